"""Turns a request for a mask into attention options, once for each forward pass."""

from typing import Any

import torch
from transformers import masking_utils

from ..torch._route import is_intercepted
from ._padding import LeftPadding, padding_options
from ._rules import Rules, read_rules

# The arguments of Transformers' mask interface. Query i is token q_offset + i, and key j is token kv_offset + j.
Request = dict[str, Any]
Options = dict[str, Any]


def is_traced() -> bool:
    """Whether tensors may be stand-ins. Transformers' `is_tracing` would take longer than the rest of a mask."""
    return torch.compiler.is_compiling() or is_intercepted()


def _may_read(tensor: torch.Tensor, request: Request) -> bool:
    """Whether to wait for the tensor's values, as "sdpa" does to find out if it can leave its mask out."""
    if not (request.get("allow_is_causal_skip", True) or request.get("allow_is_bidirectional_skip")):
        return False
    local_size = request.get("local_size")
    if request["q_length"] == 1 and local_size is not None and request["kv_length"] >= local_size:
        return False
    if is_traced() or type(tensor) is not torch.Tensor:
        return False
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def _token_numbers(request: Request, side: str) -> torch.Tensor:
    offset: int | torch.Tensor = request[f"{side}_offset"]
    numbers = torch.arange(request[f"{side}_length"], device=request["device"]) + offset
    return numbers.expand(request["batch_size"], -1)


def _per_token(values: torch.Tensor, request: Request, side: str) -> torch.Tensor:
    """The entries of values [B, tokens] for the queries or the keys."""
    return values.to(request["device"]).gather(1, _token_numbers(request, side))


def _explicit_positions(rules: Rules, request: Request) -> Options:
    options = {}
    for side in ("q", "kv"):
        if rules.positions is None:
            positions = _token_numbers(request, side)
        else:
            positions = _per_token(rules.positions, request, side)
        if rules.chunk_origins is not None:
            positions = positions - rules.chunk_origins[:, None]
        options[f"{side}_positions"] = positions.int()
    return options


def _position_options(rules: Rules, request: Request) -> Options:
    """Lines the queries up with the keys."""
    if not rules.uses_positions():
        return {}
    if rules.chunk is not None or rules.positions is not None:
        return _explicit_positions(rules, request)
    offset = request["q_offset"] - request["kv_offset"]
    if isinstance(offset, torch.Tensor) and _may_read(offset, request):
        offset = int(offset)
    # Decode from a static cache is compiled, and a number that changed in each step would compile it again.
    is_static_decode = rules.causal and request["q_length"] == 1 and not request.get("allow_is_causal_skip", True)
    if not isinstance(offset, torch.Tensor) and not is_static_decode:
        ends_line_up = offset == request["kv_length"] - request["q_length"]
        return {} if ends_line_up else {"align": "start", "q_offset": offset}
    if not rules.causal:
        return _explicit_positions(rules, request)
    kv_lengths = torch.full((request["batch_size"],), request["q_length"], dtype=torch.int32, device=request["device"])
    return {"kv_lengths": (kv_lengths + offset).int()}


def _valid_keys(request: Request) -> torch.Tensor:
    """The entries of the padding mask [B, tokens] for the keys."""
    valid: torch.Tensor = request["attention_mask"]
    first_key = request["kv_offset"]
    if first_key != 0 or valid.shape[1] != request["kv_length"]:
        valid = masking_utils.prepare_padding_mask(valid, request["kv_length"], first_key)
        valid = valid[:, first_key : first_key + request["kv_length"]]
    return valid if valid.dtype == torch.bool else valid.bool()


def describe(request: Request) -> tuple[Options, LeftPadding | None]:
    """The options that hide what the mask hides; and a faster form of them, if all that they add is left padding."""
    # A model's own function may stop the compiler on symbolic indices, where it would merely raise outside it.
    is_readable = not (request.get("use_vmap") and torch.compiler.is_compiling())
    rules = read_rules(request["mask_function"]) if is_readable else None
    if rules is None:
        never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return {"mask": masking_utils.sdpa_mask(**(request | never_skip))}, None

    options = _position_options(rules, request)
    if rules.causal:
        options["causal"] = True
    if rules.window is not None:
        options["window"] = rules.window
    if rules.chunk is not None:
        options["chunk"] = rules.chunk
    if rules.query_signs is not None:
        options["q_valid"] = _per_token(rules.query_signs, request, "q") >= 0
    if rules.segment_ids is not None:
        segment_ids = rules.segment_ids.long() - rules.segment_ids.long().min()  # the kernels would hide a negative id
        options["q_segment_ids"] = _per_token(segment_ids, request, "q").int()
        options["kv_segment_ids"] = _per_token(segment_ids, request, "kv").int()

    if request.get("attention_mask") is None:
        return options, None
    valid = _valid_keys(request)
    if "kv_lengths" in options or not _may_read(valid, request):
        return options | {"kv_valid": valid}, None
    return padding_options(options, valid, request["q_length"])
