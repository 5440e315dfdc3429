#include "arithmetic.h"

#include <stdint.h>
#include <string.h>

// The loops are plain C, which the compiler vectorises once for each width. Totals are kept for a block at a time, in
// the first-level cache.
enum { BLOCK = 512 };

#define INLINE static inline __attribute__((always_inline))

INLINE float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// A branch would keep the compiler from vectorising.
INLINE uint32_t choose(bool condition, uint32_t then, uint32_t otherwise) {
    return (then & -(uint32_t)condition) | (otherwise & ~-(uint32_t)condition);
}

INLINE float from_bfloat16(uint16_t bits) { return as_float((uint32_t)bits << 16); }

// To nearest, and on a tie to even.
INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = as_bits(value);
    return (uint16_t)choose(value != value, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// float16 has 13 bits less of mantissa, and its exponent is biased by 112 less. Its subnormals count in units of 2^-24,
// which is the last bit of 0.5f.
INLINE float from_float16(uint16_t bits) {
    uint32_t magnitude = bits & 0x7fffu;
    uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = as_bits(as_float(as_bits(0.5f) + magnitude) - 0.5f);
    return as_float(choose(magnitude < 0x400, subnormal, normal) | (bits & 0x8000u) << 16);
}

INLINE uint16_t to_float16(float value) {
    uint32_t bits = as_bits(value), magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t finite = choose(magnitude < as_bits(0x1p-14f), subnormal, normal);
    uint32_t beyond = choose(value != value, 0x7e00, 0x7c00);
    return (uint16_t)(choose(magnitude >= as_bits(0x1p16f), beyond, finite) | (bits >> 16 & 0x8000));
}

// clang-format off
typedef struct __attribute__((packed)) { uint16_t real, imag; } Complex32;
typedef struct __attribute__((packed)) { float real, imag; } Complex64;
typedef struct __attribute__((packed)) { double real, imag; } Complex128;
// clang-format on

INLINE Complex64 from_complex32(Complex32 z) { return (Complex64){from_float16(z.real), from_float16(z.imag)}; }
INLINE Complex32 to_complex32(Complex64 z) { return (Complex32){to_float16(z.real), to_float16(z.imag)}; }

// In spite of -ffp-contract=off, GCC 12 fuses products that are subtracted and added in turns, which rounds once less.
// It does not see a subtraction in a flipped sign bit.
INLINE float negated_float(float value) { return as_float(as_bits(value) ^ 1u << 31); }

INLINE double negated_double(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits ^= UINT64_C(1) << 63;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#define NEGATED(a) _Generic(a, float: negated_float, double: negated_double)(a)
#define SAME(a) (a)
#define SUM(a, b) ((a) + (b))
#define PROD(a, b) ((a) * (b))
#define WRAPPING_PROD(a, b) (1u * (a) * (b)) // two uint16_t would be multiplied as ints, which must not overflow
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN_OR_NAN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define MAX_OR_NAN(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))
#define COMPLEX_PROD(a, b)                                                                                             \
    ((Total){(a).real * (b).real + NEGATED((a).imag) * (b).imag, (a).real * (b).imag + (a).imag * (b).real})

#define DIVIDED(total, count) ((total) / (Total)(count))
#define NO_MEAN(total, count) (total)
enum { NO_MEAN_EXISTS, DIVIDED_EXISTS }; // so that no loop is compiled for a mean that there is not

// Each row is a kernel: its name; the types of its input, total and result; how an input becomes a total, how totals
// are combined, how a mean is taken, and how a total becomes a result.
#define FLOAT_KERNELS(X, name, Input, Total, load, store)                                                              \
    X(name##_sum, Input, Total, Input, load, SUM, DIVIDED, store)                                                      \
    X(name##_prod, Input, Total, Input, load, PROD, NO_MEAN, store)                                                    \
    X(name##_min, Input, Total, Input, load, MIN_OR_NAN, NO_MEAN, store)                                               \
    X(name##_max, Input, Total, Input, load, MAX_OR_NAN, NO_MEAN, store)

#define ORDERED_KERNELS(X, name)                                                                                       \
    X(name##_min, name##_t, name##_t, name##_t, SAME, MIN, NO_MEAN, SAME)                                              \
    X(name##_max, name##_t, name##_t, name##_t, SAME, MAX, NO_MEAN, SAME)                                              \
    X(name##_mean, name##_t, double, double, (double), SUM, DIVIDED, SAME)

#define INTEGER_KERNELS(X, bits)                                                                                       \
    X(uint##bits##_sum, uint##bits##_t, uint##bits##_t, uint##bits##_t, SAME, SUM, NO_MEAN, SAME)                      \
    X(uint##bits##_prod, uint##bits##_t, uint##bits##_t, uint##bits##_t, SAME, WRAPPING_PROD, NO_MEAN, SAME)           \
    ORDERED_KERNELS(X, int##bits)                                                                                      \
    ORDERED_KERNELS(X, uint##bits)

#define KERNELS(X)                                                                                                     \
    FLOAT_KERNELS(X, float32, float, float, SAME, SAME)                                                                \
    FLOAT_KERNELS(X, float64, double, double, SAME, SAME)                                                              \
    FLOAT_KERNELS(X, float16, uint16_t, float, from_float16, to_float16)                                               \
    FLOAT_KERNELS(X, bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)                                            \
    INTEGER_KERNELS(X, 8)                                                                                              \
    INTEGER_KERNELS(X, 16)                                                                                             \
    INTEGER_KERNELS(X, 32)                                                                                             \
    INTEGER_KERNELS(X, 64)                                                                                             \
    X(bool_sum, uint8_t, int64_t, int64_t, (int64_t), SUM, NO_MEAN, SAME)                                              \
    X(bitwise_and, uint8_t, uint8_t, uint8_t, SAME, AND, NO_MEAN, SAME)                                                \
    X(bitwise_or, uint8_t, uint8_t, uint8_t, SAME, OR, NO_MEAN, SAME)                                                  \
    X(bitwise_xor, uint8_t, uint8_t, uint8_t, SAME, XOR, NO_MEAN, SAME)                                                \
    X(complex32_prod, Complex32, Complex64, Complex32, from_complex32, COMPLEX_PROD, NO_MEAN, to_complex32)            \
    X(complex64_prod, Complex64, Complex64, Complex64, SAME, COMPLEX_PROD, NO_MEAN, SAME)                              \
    X(complex128_prod, Complex128, Complex128, Complex128, SAME, COMPLEX_PROD, NO_MEAN, SAME)

// `out` may be a row, but no element depends on another. Without being told so, the compiler would not vectorise then.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define WRITE(Type, start, end, value) INDEPENDENT for (size_t i = start; i < end; i++)((Type *)out)[i] = value

#define FINISH(start, end, total, mean, store)                                                                         \
    if (mean##_EXISTS && how->is_mean) {                                                                               \
        WRITE(Result, start, end, store(mean(total, row_count)));                                                      \
    } else if (sizeof(Total) > sizeof(Result) && how->is_partial) {                                                    \
        WRITE(Total, start, end, total);                                                                               \
    } else {                                                                                                           \
        WRITE(Result, start, end, store(total));                                                                       \
    }

// A tensor need not be aligned, as when it comes from `torch.frombuffer`.
#define DEFINE_KERNEL(name, InputType, TotalType, ResultType, load, combine, mean, store)                              \
    static void name(const Reduction *how, const char *const *rows, int row_count, char *out, size_t count) {          \
        typedef InputType __attribute__((aligned(1))) Input;                                                           \
        typedef ResultType __attribute__((aligned(1))) Result;                                                         \
        typedef TotalType Total;                                                                                       \
        if (row_count == 1) {                                                                                          \
            FINISH(0, count, load(((const Input *)rows[0])[i]), mean, store);                                          \
            return;                                                                                                    \
        }                                                                                                              \
        const Input *first = (const Input *)rows[0], *last = (const Input *)rows[row_count - 1];                       \
        if (row_count == 2) {                                                                                          \
            FINISH(0, count, combine(load(first[i]), load(last[i])), mean, store);                                     \
            return;                                                                                                    \
        }                                                                                                              \
        _Alignas(64) Total totals[BLOCK];                                                                              \
        for (size_t start = 0; start < count; start += BLOCK) {                                                        \
            size_t end = MIN(count, start + BLOCK);                                                                    \
            for (size_t i = start; i < end; i++)                                                                       \
                totals[i - start] = combine(load(first[i]), load(((const Input *)rows[1])[i]));                        \
            for (int row = 2; row < row_count - 1; row++)                                                              \
                for (size_t i = start; i < end; i++)                                                                   \
                    totals[i - start] = combine(totals[i - start], load(((const Input *)rows[row])[i]));               \
            FINISH(start, end, combine(totals[i - start], load(last[i])), mean, store);                                \
        }                                                                                                              \
    }

enum { BASELINE, AVX2, AVX512, WIDTHS };
static const char *const WIDTH_NAMES[WIDTHS] = {"baseline", "avx2", "avx512"};

// Not `target_clones`, which needs glibc.
#if defined(__x86_64__)
#define DEFINE(name, ...)                                                                                              \
    DEFINE_KERNEL(name, __VA_ARGS__)                                                                                   \
    __attribute__((target("avx2"))) DEFINE_KERNEL(name##_avx2, __VA_ARGS__)                                            \
        __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) DEFINE_KERNEL(name##_avx512, __VA_ARGS__)
#define VERSIONS(name) {name, name##_avx2, name##_avx512}

static int widest(void) {
    bool has_avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? AVX512 : __builtin_cpu_supports("avx2") ? AVX2 : BASELINE;
}
#else
#define DEFINE DEFINE_KERNEL
#define VERSIONS(name) {name}

static int widest(void) { return BASELINE; }
#endif

KERNELS(DEFINE)

#define ENTRY(name, Input, Total, Result, ...) {#name, VERSIONS(name), sizeof(Input), sizeof(Total), sizeof(Result)},

static const struct {
    const char *name;
    Kernel *versions[WIDTHS];
    size_t input_size, total_size, result_size;
} TABLE[] = {KERNELS(ENTRY)};

static int limit = WIDTHS - 1;

const char *vector_width(void) { return WIDTH_NAMES[MIN(limit, widest())]; }

bool set_vector_width(const char *name) {
    for (int width = 0; width <= widest(); width++)
        if (strcmp(name, WIDTH_NAMES[width]) == 0) {
            limit = width;
            return true;
        }
    return false;
}

bool find_reduction(const char *name, bool is_mean, bool is_partial, Reduction *found) {
    for (size_t i = 0; i < sizeof TABLE / sizeof *TABLE; i++)
        if (strcmp(name, TABLE[i].name) == 0) {
            is_partial &= !is_mean;
            size_t result_size = is_partial ? TABLE[i].total_size : TABLE[i].result_size;
            Kernel *kernel = TABLE[i].versions[MIN(limit, widest())];
            *found = (Reduction){kernel, TABLE[i].input_size, result_size, is_mean, is_partial};
            return true;
        }
    return false;
}
