// Reductions of rows in memory. They give the bits that `_collectives/arithmetic.py` gives.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct Reduction Reduction;

// `out[i] = op(rows[0][i], rows[1][i], ...)`, from left to right. `out` may be one of the rows.
typedef void Kernel(const Reduction *reduction, const char *const *rows, int row_count, char *out, size_t count);

struct Reduction {
    Kernel *kernel;
    size_t input_size, result_size; // of an element
    bool is_mean;
    bool is_partial; // the result stays in the type in which it was accumulated
};

// By a name such as "float32_sum". Returns false if there is no such kernel.
bool find_reduction(const char *name, bool is_mean, bool is_partial, Reduction *found);

// The widest vectors that kernels use: "avx512", "avx2" or "baseline", which is SSE2 or NEON. It starts as the widest
// that this CPU has. Setting it returns false if the CPU lacks them.
const char *vector_width(void);
bool set_vector_width(const char *name);
