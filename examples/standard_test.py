"""The usual test of a generated kernel: five random inputs, one shape, allclose at 1e-2.

    python examples/standard_test.py REFERENCE CANDIDATE

It runs the candidate in this process, so give it only code that you trust.
"""

import os
import runpy
import sys

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

task, candidate = runpy.run_path(sys.argv[1]), runpy.run_path(sys.argv[2])
models = []
for build in (task["Model"], candidate["ModelNew"]):
    torch.manual_seed(42)
    models.append(build(*task["get_init_inputs"]()).to(device))

passed = 0
for _ in range(5):
    inputs = [tensor.to(device) for tensor in task["get_inputs"]()]
    passed += torch.allclose(*(model(*inputs) for model in models), atol=1e-2, rtol=1e-2)
print(f"the standard test: {passed} of 5 trials pass")
sys.exit(passed < 5)
