"""The cases that the docs report, and the runs that measure them. Each run is one file in bench/results/."""

from collections.abc import Iterable
from dataclasses import dataclass, field

# ---- Cases beside peers, by subject ----

GPU_CASES = {
    "prefill": [
        "prefill-4k",
        "prefill-16k",
        "prefill-1k",
        "prefill-8k-full",
        "prefill-d64",
        "prefill-d192",
        "prefill-d256",
        "prefill-packed",
    ],
    "sparse attention": ["splash-1k", "documents-1500", "blocks-10", "blocks-64"],
}
GPU_MLA_CASES = {
    "MLA decode": ["decode-mla", "decode-mla-128", "decode-mla-2-tokens", "decode-mla-32k"],
    "MLA over listed keys": ["listed-mla-prefill", "listed-mla-128k"],
    "prefill at head size 512": ["prefill-d512"],
}
GPU_TRAINING_CASES = {
    "backward pass": [
        "backward-4k",
        "backward-8k-full",
        "backward-d64",
        "backward-d192",
        "backward-d256",
        "backward-d256-8k",
        "backward-d512",
        "backward-vit",
        "backward-f32",
    ],
    "bias, either pass": ["bias-t5", "bias-keys", "bias-swin", "backward-bias"],
    "dropout, either pass": ["dropout-batch", "backward-dropout"],
}
GPU_MODEL_CASES = {
    "fp8": ["fp8-4k", "fp8-16k", "fp8-8k-full"],
    "other head sizes, and f32": ["prefill-d72", "prefill-d100", "prefill-d160", "prefill-f32"],
    "short sequences": ["short-512", "short-vit", "short-77-keys", "short-packed-16", "short-packed-64"],
}
GPU_SERVING_CASES = {
    "decode": ["decode-1k", "decode-32k", "decode-128k", "decode-batch"],
    "paged decode": [
        "decode-128k-paged",
        "decode-even",
        "decode-ragged",
        "serve-decode",
        "serve-decode-page-1",
        "serve-decode-h64",
        "serve-4-tokens",
    ],
    "paged prefill": ["options-paged", "serve-mixed", "serve-mixed-page-1", "serve-chunk"],
}
GPU_STEP_CASES = ["ssd-step", "ssd-step-bf16", "conv-4k", "delta-step"]
CPU_CASES = {
    "prefill": ["prefill-2k", "prefill-2k-f16", "prefill-2k-bf16", "prefill-encoder", "prefill-4k-full"],
    "decode": ["decode-32k", "decode-32k-f16"],
    "sparse attention": ["splash-512"],
    "backward pass": ["backward-2k"],
    "bias": ["bias-swin"],
    "SSD step": ["ssd-step"],
}
GGML_CASES = {
    "prefill, f16": "prefill-2k-f16",
    "decode, f16": "decode-32k-f16",
    "decode, q8_0": "decode-32k-q8_0-int8",
    "decode, q4_0": "decode-32k-q4_0-int8",
    "SSD scan": "ssd-2k",
    "SSD step": "ssd-step",
}
MANY_THREAD_CASES = ["prefill-2k", "prefill-2k-bf16"]

# ---- Cases of attnkit alone, by their heading in a table ----

GPU_OPTIONS = {
    "No option": "options-none",
    "Causality as a bias": "options-bias",
    "Softcap": "options-softcap",
    "ALiBi": "options-alibi",
    "Dropout": "dropout-4k",
    "f32 queries and an f16 cache": "llama-causal",
    "The same, with causality as a bias": "llama-bias",
}
GPU_CACHES = {
    "fp8": "cache-fp8",
    "q8_0": "cache-q8_0",
    "q4_0": "cache-q4_0",
    "fp8, D64": "cache-fp8-d64",
    "q8_0, D64": "cache-q8_0-d64",
    "q4_0, D64": "cache-q4_0-d64",
}
GPU_DECODES = {
    "f32 queries and products": "decode-8k-f32-queries",
    "A layout that shows the last quarter of the keys": "decode-8k-clustered",
    "4096 sequences of 64 keys, in pages of 16": "decode-short",
    "One sequence of 131,072 keys, with `batch_invariant`": "decode-128k-invariant",
}
# What each of those is measured against.
GPU_BASELINES = {case: f"{case}-as-bf16" for case in GPU_CACHES.values()} | dict.fromkeys(
    GPU_DECODES.values(), "decode-8k"
)
CPU_CACHES = {
    "f32": "decode-32k",
    "f16": "decode-32k-f16",
    "f16, token-major": "decode-token-major",
    "f16, in pages of 16": "decode-paged",
    "fp8": "decode-32k-fp8",
    "q8_0": "decode-32k-q8_0",
    "q4_0": "decode-32k-q4_0",
    "q8_0, with int8 products": "decode-32k-q8_0-int8",
    "q4_0, with int8 products": "decode-32k-q4_0-int8",
}
CPU_DECODES = {
    "2048 keys, token-major": "decode-2k",
    "2048 of the keys, scattered by a bias, token-major": "decode-scattered",
    "2048 of the keys, scattered by a mask": "decode-scattered-heads",
    "4 tokens": "decode-4-tokens",
    "4 tokens, bf16": "decode-4-tokens-bf16",
    "4 tokens, q8_0 with int8 products": "decode-4-tokens-int8",
    "MLA, H16/1 D576/512, bf16": "decode-mla",
    "H9/3 D64 on 4096 keys, token-major, with a bias": "decode-small-model",
}
CPU_AMX_DECODES = {
    "H64/8": "decode-group-8",
    "4 tokens, H32/8": "decode-4-tokens-bf16",
    "MLA, H16/1 D576/512": "decode-mla",
}
# Each with the case that has as many keys in a row.
CPU_LISTS = {
    "f16, token-major": ("decode-listed", "decode-2k"),
    "f16, in pages of 16": ("decode-listed-paged", "decode-2k-paged"),
    "q8_0, token-major": ("decode-listed-q8_0", "decode-2k-q8_0"),
    "f16, head-major": ("decode-listed-heads", "decode-2k-heads"),
    "MLA, H128/1 D576/512, bf16": ("decode-listed-mla", "decode-2k-mla"),
}
# Each with the plain case whose rate it is measured against.
CPU_SHAPES = {
    "256 sequences of 16 tokens": ("short-packed-16", "prefill-2k"),
    "64 sequences of 64 tokens": ("short-packed-64", "prefill-2k"),
    "256 sequences of 16 tokens, bf16": ("short-packed-16-bf16", "prefill-2k-bf16"),
    "64 sequences of 64 tokens, bf16": ("short-packed-64-bf16", "prefill-2k-bf16"),
    "256 sequences of 11 to 72 tokens, H12/12 D64, bf16, not causal": ("short-sentences-bf16", "prefill-2k-bf16"),
} | {
    f"D{size}, {call}": (case.format(size), case.format(128))
    for call, case in (("prefill", "prefill-d{}"), ("prefill, bf16", "prefill-d{}-bf16"), ("decode, f16", "decode-d{}"))
    for size in (72, 96, 160)
}
CPU_PROMPTS = {"f16, which multiplies in f32": "llama-prompt", "bf16": "llama-prompt-bf16"}
CPU_STEPS = {
    "B16 H128, one token, in place": "ssd-step",
    "The same, with four tokens": "ssd-step-4-tokens",
    "B1 H48, one token, from one pool to another": "ssd-step-two-pools",
}
GPU_MAMBA = {
    "Scan, B4 S4096 H128 G8": "ssd-4k",
    "The same, with a gate z": "ssd-gate",
    "The same, with a state size of 16": "ssd-n16",
    "The same, in f32": "ssd-f32",
    "The same, backward": "ssd-backward",
    "Scan, B1 S2048 H80 G1": "ssd-2k",
    "Scan, B1 S65536 H8 G1": "ssd-long",
    "Scan, B128 S128 H128 G8": "ssd-short",
    "Step, B128 H128 G8, with four tokens": "ssd-step-4-tokens",
    "Step, B1024 H128 G8, with a state size of 16": "ssd-step-n16",
    "The convolution's backward pass, B4 S4096 C8192": "conv-backward",
}
GPU_DELTA = {
    "Scan, B4 S4096 H16/32": "delta-4k",
    "Scan, B1 S32768 H4/8": "delta-long",
    "Scan, B4 S4096 H32/32, a gate for each channel": "delta-4k-channels",
}
# Each has a case on a sixteenth of the tokens, whose name ends in -part.
GPU_LONG = {
    "documents of 512": "long-documents",
    "four neighbouring listed blocks of 128 to a row": "long-blocks",
    "four blocks that lie far apart": "long-far-blocks",
    "a window of 384 and four first keys": "long-splash",
}
CPU_DELTA_CASES = ["delta-2k"]
BLOCK_SHARES = {f"{percent}%": f"blocks-{percent}" for percent in (1, 10, 25, 50, 100)} | {"No layout": "blocks-none"}
SCALING_CASES = ["prefill-2k", "prefill-2k-bf16", "prefill-encoder", "ssd-2k", "ssd-2k-bf16", "decode-32k-f16"]
GPU_GROWTH_CASES = ["options-none", "splash-1k", "documents-1500", "blocks-10", "backward-d256", "ssd-2k"]
CPU_GROWTH_CASES = ["splash-512", "blocks-10", "ssd-2k"]

# Caps on the instruction set stand in for older CPUs: LIBXSMM_TARGET, and the ATTNKIT_CPU_ISA of such a CPU.
LIBXSMM_TARGETS = {"skx": "avx512", "hsw": "avx2", "snb": "portable", "wsm": "portable"}

# ---- Runs ----

LLAMA_CPP_RUNS = {
    f"llama-cpp-{phase}-{depth}": (phase, depth) for depth in ("4096", "0") for phase in ("prompt", "generation")
}
FEW_THREADS = 2
MANY_THREADS = 16


@dataclass(frozen=True)
class Run:
    with_peers: bool  # by the script, or else by attnkit-bench
    flags: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    script: str = "compare.py"


def _select(*groups: Iterable[str]) -> list[str]:
    return ["--case", f"@({'|'.join(name for group in groups for name in group)})"]


def _cpu(threads: int) -> list[str]:
    return ["--backend", "cpu", "--threads", str(threads)]


def _libxsmm_run(target: str, products: str) -> Run:
    shape = ["--seq", "512", "--heads", "4", "--kv-heads", "2", "--causal"]
    caps = {"ATTNKIT_CPU_ISA": LIBXSMM_TARGETS[target], "LIBXSMM_TARGET": target}
    return Run(False, [*_cpu(1), *_BRIEFLY, "--products", products, *shape], caps)


_CUDA = ["--backend", "cuda"]
_CPU_PEERS = [*_cpu(FEW_THREADS), "--rounds", "7", *_select(*CPU_CASES.values())]
_BRIEFLY = ["--seconds", "0.2"]
_LONGER = ["--longer", "10"]
_NO_SPINNING = {"KMP_BLOCKTIME": "5"}  # or PyTorch's idle threads slow attnkit's down
_AVX2 = {
    "ATTNKIT_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_GPU_ALONE = _select(GPU_OPTIONS.values(), BLOCK_SHARES.values(), GPU_GROWTH_CASES)

RUNS = {
    "gpu-peers": Run(True, [*_CUDA, "--rounds", "41", *_select(*GPU_CASES.values())]),
    "gpu-mla": Run(True, [*_CUDA, "--rounds", "41", *_select(*GPU_MLA_CASES.values())]),
    "gpu-training": Run(True, [*_CUDA, "--rounds", "21", *_select(*GPU_TRAINING_CASES.values())]),
    "gpu-mamba": Run(False, [*_CUDA, *_select(GPU_MAMBA.values())]),
    "gpu-models": Run(True, [*_CUDA, "--rounds", "21", *_select(*GPU_MODEL_CASES.values())]),
    "gpu-serving": Run(True, [*_CUDA, "--rounds", "41", *_select(*GPU_SERVING_CASES.values())]),
    "gpu-steps": Run(True, [*_CUDA, "--rounds", "21", *_select(GPU_STEP_CASES)]),
    "gpu-long": Run(False, [*_CUDA, *_select(f"{case}?(-part)" for case in GPU_LONG.values())]),
    "gpu-decode": Run(False, [*_CUDA, *_select(GPU_BASELINES, sorted(set(GPU_BASELINES.values())))]),
    "gpu-alone": Run(False, [*_CUDA, *_GPU_ALONE]),
    "gpu-delta": Run(False, [*_CUDA, *_select(GPU_DELTA.values())]),
    "gpu-generic": Run(False, [*_CUDA, *_select(["options-none"])], {"ATTNKIT_CUDA_ARCH": "80"}),
    "gpu-longer": Run(False, [*_CUDA, *_LONGER, *_select(GPU_GROWTH_CASES)]),
    "cpu-peers": Run(True, _CPU_PEERS, _NO_SPINNING),
    "cpu-ggml": Run(True, [*_cpu(FEW_THREADS), "--rounds", "5", *_select(GGML_CASES.values())], _NO_SPINNING),
    "cpu-delta": Run(True, [*_cpu(FEW_THREADS), "--rounds", "5", *_select(CPU_DELTA_CASES)], _NO_SPINNING),
    "cpu-peers-avx2": Run(True, _CPU_PEERS, _NO_SPINNING | _AVX2),
    "cpu-peers-many-threads": Run(True, [*_cpu(MANY_THREADS), *_select(MANY_THREAD_CASES)], _NO_SPINNING),
    "cpu-alone": Run(False, [*_cpu(FEW_THREADS), *_BRIEFLY, *_select(BLOCK_SHARES.values())]),
    **{
        f"cpu-{name}{suffix}": Run(False, [*_cpu(FEW_THREADS), *_select(cases.values())], cap)
        for name, cases in (("caches", CPU_CACHES), ("decodes", CPU_DECODES))
        for suffix, cap in (("", {}), ("-avx2", {"ATTNKIT_CPU_ISA": "avx2"}))
    },
    **{
        f"cpu-amx-decodes{suffix}": Run(False, [*_cpu(FEW_THREADS), *_select(CPU_AMX_DECODES.values())], cap)
        for suffix, cap in (("", {}), ("-avx512", {"ATTNKIT_CPU_ISA": "avx512"}))
    },
    "cpu-lists": Run(False, [*_cpu(1), *_BRIEFLY, *_select(*CPU_LISTS.values())]),
    "cpu-lists-xeon": Run(False, [*_cpu(1), *_select(*CPU_LISTS.values())]),
    "cpu-shapes": Run(False, [*_cpu(1), *_select(sorted(set().union(*CPU_SHAPES.values())))]),
    "cpu-prompts-and-steps": Run(False, [*_cpu(FEW_THREADS), *_select(CPU_PROMPTS.values(), CPU_STEPS.values())]),
    "cpu-one-thread": Run(False, [*_cpu(1), *_BRIEFLY, *_select(SCALING_CASES)]),
    "cpu-many-threads": Run(False, [*_cpu(MANY_THREADS), *_BRIEFLY, *_select(SCALING_CASES, CPU_GROWTH_CASES)]),
    "cpu-longer": Run(False, [*_cpu(MANY_THREADS), *_BRIEFLY, *_LONGER, *_select(CPU_GROWTH_CASES)]),
    **{
        name: Run(True, ["--threads", str(FEW_THREADS), "--phases", phase, "--depths", depth], script="llama_cpp.py")
        for name, (phase, depth) in LLAMA_CPP_RUNS.items()
    },
    **{
        f"products-{target}-{products}": _libxsmm_run(target, products)
        for target in LIBXSMM_TARGETS
        for products in ("own", "libxsmm")
    },
}
