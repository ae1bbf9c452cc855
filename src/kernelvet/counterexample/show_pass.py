"""Compares the two models in this folder on the task's own inputs. It needs only torch, and what they import.

    python show.py

Exit status: 0 they agree to 1% under three seeds, 1 they do not, 3 the run went wrong in another way.
Without a GPU, Triton's own interpreter runs the kernels.
"""

from kernelvet.counterexample.show import DEVICE
from kernelvet.counterexample.show_task import differ, drawn, has_dropout, loaded, models_of, output_of


def main() -> int:
    kinds, status = loaded(timing=DEVICE == "cuda"), 0
    for number in (1, 2, 3):
        models = models_of(kinds, number)
        inputs = drawn()
        own, got = (output_of(model, inputs, number) for model in models)
        if (wrong := differ(got, own)) and has_dropout(models[0]):
            print("dropout may draw other numbers, so again in eval mode")
            own, got = (output_of(model.eval(), inputs, number) for model in models)
            wrong = differ(got, own)
        status |= wrong
    return status
