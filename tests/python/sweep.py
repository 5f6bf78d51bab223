"""Compares every Hugging Face text family on attnkit with eager attention. `.ci/transformers` runs it."""

import argparse
import collections
import contextlib
import copy
import inspect
import time
import warnings
from dataclasses import dataclass
from unittest import mock

import tiny_models
import torch
import transformers

import attnkit
import attnkit.transformers
from attnkit.torch._plain import attend_plainly
from attnkit.transformers import _batching, _documents, _layer

TOKENS = 12
PADDING = 3
TOLERANCE = 1e-3  # of the largest value
REFUSAL = "attnkit cannot run"


@dataclass
class Outcome:
    verdict: str  # match, no attention, refused, unbuilt or WRONG
    detail: str


@contextlib.contextmanager
def recorded_calls():
    """Yields a list, which gets the options of every call that reaches attnkit."""
    calls = []

    def recording(*arrays, **options):
        calls.append(options)
        return attnkit.flash_attention(*arrays, **options)

    def recording_if_plain(q, k, v, options, form):
        out = attend_plainly(q, k, v, options, form)
        if out is not None:
            calls.append(options)
        return out

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_layer, "attend_plainly", recording_if_plain))
        for module in (_batching, _documents, _layer):
            stack.enter_context(mock.patch.object(module, "flash_attention", recording))
        yield calls


def _inputs(kind, padding=None):
    ids = torch.randint(4, tiny_models.VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids}
    if padding is not None:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][0, slice(PADDING) if padding == "left" else slice(-PADDING, None)] = 0
    if kind == "seq2seq":
        inputs["decoder_input_ids"] = ids.flip(1)
    return inputs


def _real_outputs(model, kind, padding=None, **arguments):
    """What a query that sees no key gets is left out: eager attention averages every value there."""
    inputs = _inputs(kind, padding)
    outputs = model(**inputs, **arguments)[0]
    return outputs if padding is None or kind == "seq2seq" else outputs[inputs["attention_mask"].bool()]


def _packed(model, kind):
    positions = torch.cat([torch.arange(TOKENS - 4), torch.arange(4)]).expand(2, -1)
    return _real_outputs(model, kind, position_ids=positions, use_cache=False)


def _generated(model, kind, cache):
    inputs = _inputs("causal", "left" if kind == "causal" else "right")
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": 3, "eos_token_id": None, "disable_compile": True}
    options |= {"cache_implementation": cache, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs, **options).logits)


def _gradients(model, kind):
    with torch.enable_grad():
        outputs = _real_outputs(model, kind, "right")
        loss = (outputs * torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))).sum()
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _cases(model, kind):
    cases = {
        "plain": lambda model: _real_outputs(model, kind),
        "left-padded": lambda model: _real_outputs(model, kind, "left"),
        "right-padded": lambda model: _real_outputs(model, kind, "right"),
        "gradients": lambda model: _gradients(model, kind),
    }
    parameters = inspect.signature(model.forward).parameters
    if "position_ids" in parameters:
        cases["packed"] = lambda model: _packed(model, kind)
    if "logits_to_keep" in parameters:
        cases["logits_to_keep"] = lambda model: _real_outputs(model, kind, logits_to_keep=4)
    if kind != "encoder":
        cases["dynamic-cache"] = lambda model: _generated(model, kind, None)
        cases["static-cache"] = lambda model: _generated(model, kind, "static")
    return cases


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _run(case, model):
    torch.manual_seed(0)
    with torch.no_grad():
        return case(model)


def _eager_results(model, cases):
    """The results of the cases that the family itself supports."""
    results = {"plain": _run(cases["plain"], model)}
    if not results["plain"].isfinite().all():
        raise ValueError("its eager result is not finite")
    for name, case in cases.items():
        with contextlib.suppress(Exception):
            if name not in results and (result := _run(case, model)).isfinite().all():
                results[name] = result
    return results


def _fault(case, model, expected):
    try:
        error = (_run(case, model) - expected).abs().max() / expected.abs().max()
    except Exception as exception:
        return _summary(exception)
    return None if error <= TOLERANCE else f"off by {error:.2g}"


def _refusal(model_class, config):
    try:
        with torch.device("meta"):
            model_class._from_config(copy.deepcopy(config), attn_implementation="attnkit")
    except ValueError as error:
        if REFUSAL in str(error):
            return str(error).split(". ")[0]
        raise
    return None


def check_family(family):
    try:
        model_class, config = tiny_models.class_and_config(family)
        kind = family.split("/")[0]
        if kind == "seq2seq" and not config.is_encoder_decoder:  # a causal model that also hears speech
            kind = "causal"
        with contextlib.suppress(Exception):  # any other error comes again below
            if (refusal := _refusal(model_class, config)) is not None:
                return Outcome("refused", refusal)
        source = tiny_models.eager_model(model_class, config)
        cases = _cases(source, kind)
        expected = _eager_results(tiny_models.load(source, "eager"), cases)
    except Exception as error:
        return Outcome("unbuilt", _summary(error))

    try:
        model = tiny_models.load(source, "attnkit")
    except Exception as error:
        return Outcome("WRONG", _summary(error))
    with recorded_calls() as calls:
        faults = {name: _fault(cases[name], model, result) for name, result in expected.items()}
    if any(faults.values()) and all(REFUSAL in fault for fault in faults.values() if fault):
        return Outcome("refused", next(filter(None, faults.values())))
    if any(faults.values()):
        return Outcome("WRONG", "; ".join(f"{name}: {fault}" for name, fault in faults.items() if fault))
    return Outcome("match" if calls else "no attention", f"{len(calls)} calls in {' '.join(expected)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=tiny_models.FAMILIES, help="such as causal/llama")
    families = parser.parse_args().families
    if unknown := set(families) - set(tiny_models.FAMILIES):
        parser.error(f"there is no family {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    counts = collections.Counter()
    for family in families:
        outcome = check_family(family)
        counts[outcome.verdict] += 1
        print(f"{outcome.verdict:12} {family:36} {outcome.detail}", flush=True)
    print(f"Transformers {transformers.__version__}, {time.process_time():.0f} s of CPU time: {dict(counts)}")
    return 1 if counts["WRONG"] or not counts["match"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
