"""Writing to a KV cache, and merging partial results."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from ._arrays import Arguments, Array, ArrayT, dtype_of, new
from ._header import MAX_PARTS
from ._kinds import (
    FLOAT_DTYPE,
    FLOATS,
    INDICES,
    INTEGER,
    ROWS,
    Arrays,
    Checked,
    Float32s,
    Rows,
    Threads,
    TypeName,
    Values,
)
from ._library import Error
from ._operator import Operator, Unpack, checks_names, kinds_of, lists_options, new_out


class CacheOptions(TypedDict, total=False):
    k_type: Annotated[TypeName, 'what the bytes of k_cache hold: "fp8_e4m3", or one of ggml\'s types, such as "q8_0"']
    v_type: Annotated[TypeName, "likewise for v_cache"]
    k_scale: Annotated[Float32s, "[1], [Hkv] or [B, Hkv]: a key is divided by it"]
    v_scale: Annotated[Float32s, "likewise for values"]
    threads: Threads
    checked: Checked


def _allocate_merged(first: Any, arguments: Arguments) -> Arguments:
    if not arguments["count"] == len(arguments["outs"]) == len(arguments["lses"]):
        raise Error(f"count is {arguments['count']}; expected the number of outs and of lses")
    return new_out(first, arguments, first.shape, zeroed=False) | {"lse": new(first, first.shape[:-1], "float32")}


WRITE_CACHE = Operator(
    "write_cache",
    "ak_write_cache",
    inputs={"k": ROWS, "k_cache": Rows(is_output=True, type_option="k_type"), "slots": INDICES},
    options={"v": ROWS, "v_cache": Rows(is_output=True, type_option="v_type")} | kinds_of(CacheOptions),
    query="ak_write_cache_query",
)
MERGE = Operator(
    "merge_attention",
    "ak_merge_attention",
    inputs={"outs": Arrays(ROWS), "lses": Arrays(FLOATS), "count": INTEGER},
    options={"out_dtype": FLOAT_DTYPE, "threads": INTEGER},
    results=("out", "lse"),
    allocate=_allocate_merged,
    query="ak_merge_query",
)


@lists_options(CacheOptions)
def write_cache(
    k: Array, v: Array | None, k_cache: Array, v_cache: Array | None, slots: Values, **options: Unpack[CacheOptions]
) -> None:
    """Stores k and v, [T, Hkv, D] or [B, S, Hkv, D], at `slots` of caches [pages, page_size, Hkv, D], in place.

    Slot n is token n % page_size of page n // page_size, and a negative one is skipped. v and v_cache may be None.
    """
    WRITE_CACHE.call(k, {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, **options})


def _merge(outs: list[Any], lses: list[Any], dtype: str | None, threads: int | None) -> tuple[Any, Any]:
    results = MERGE.call(
        outs[0], {"outs": outs, "lses": lses, "count": len(outs), "out_dtype": dtype, "threads": threads}
    )
    return results["out"], results["lse"]


@checks_names
def merge_attention(
    outs: Sequence[ArrayT] | ArrayT, lses: Sequence[Array] | Array, *, threads: int | None = None
) -> tuple[ArrayT, ArrayT]:
    """Combines results over disjoint sets of keys into (out, lse) over them all. out has the first part's type."""
    out_parts: list[Any] = list(outs)  # type: ignore[arg-type]
    lse_parts: list[Any] = list(lses)  # type: ignore[arg-type]
    if not out_parts or len(out_parts) != len(lse_parts):
        counts = f"outs has {len(out_parts)} parts and lses {len(lse_parts)}"
        raise Error(f"{counts}; expected as many of each, and at least one")
    dtype = dtype_of(MERGE.native(out_parts[0])) if len(out_parts) > MAX_PARTS else None
    while len(out_parts) > MAX_PARTS:  # the first parts become one, in f32 so that only the last result is rounded
        out, lse = _merge(out_parts[:MAX_PARTS], lse_parts[:MAX_PARTS], "float32", threads)
        out_parts = [out, *out_parts[MAX_PARTS:]]
        lse_parts = [lse, *lse_parts[MAX_PARTS:]]
    return _merge(out_parts, lse_parts, dtype, threads)
