"""Which tests `pytest --device` runs: those in this folder, and the conformance tests that are about tensors."""

_CONFORMANCE = {"gradients", "hand_over", "in_place", "messages", "moves", "redistribute", "reductions", "values"}

_ONLY_ON_CPU = {
    # They expect CPU results, as a join of Python numbers gives, or a message that describes CPU tensors.
    "test_scalars_join_as_tensors_of_length_one",
    "test_torch_modes_do_not_matter",
    "test_pieces_that_do_not_fit_are_named_on_every_rank",
    # They count on short cuts that only CPU tensors take.
    "test_large_tensors_are_sent_without_a_copy_and_small_ones_together",
    "test_a_move_like_the_last_takes_one_round_and_one_that_only_seems_so_is_still_right",
}

# The fake accelerator has no sparse tensors, and cannot resize storage.
_NOT_ON_FAKE = {
    "test_bad_use_raises_before_anything_leaves",
    "test_parameters_in_records_and_gradients_of_unusual_kinds",
    "test_results_own_their_memory",
}

# Only the fake accelerator can be made to do this, or can see it.
_ONLY_ON_FAKE = {
    "test_an_error_that_nccl_reports_ends_the_process",
    "test_a_future_leaves_the_programs_stream_free",
    "test_a_call_without_device_tensors_stays_out_of_a_graphs_capture",
    "test_a_program_that_never_uses_the_device_keeps_its_backward_on_the_cpu",
}


def runs_on(device, item, where):
    """`device` is None for the run on the CPU."""
    folder, subject = item.path.parent.name, item.path.stem.removeprefix("test_")
    if folder == "devices":
        return (
            item.originalname not in _ONLY_ON_FAKE
            if device == "cuda"
            else device == "fake" and not subject.startswith("cuda")
        )
    if device is None:
        return True
    left_out = _ONLY_ON_CPU | _NOT_ON_FAKE if device == "fake" else _ONLY_ON_CPU
    is_about_tensors = folder == "conformance" and subject in _CONFORMANCE and item.originalname not in left_out
    return is_about_tensors and where is not None and not item.get_closest_marker("soak")
