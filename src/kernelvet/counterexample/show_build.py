"""Shows that the candidate in this folder does not build. It needs only torch, and what the two models import.

    python show.py

Exit status: 1 it does not build, for the reason in verdict.json, 0 it does, 3 something else went wrong.
"""

import sys
import traceback

from kernelvet.counterexample.show import HERE, load, settings
from kernelvet.counterexample.show_task import models_of


def main() -> int:
    models_of([load(HERE / "reference.py", "Model")], 1)
    try:
        models_of([load(HERE / "candidate.py", settings["entry"])], 1)
    except Exception as error:
        traceback.print_exc(-1, sys.stdout, chain=False)
        stored = settings["finding"]["message"]
        compiler = "does not compile" in stored and "building extension" in str(error) and "error" in str(error)
        return 1 if compiler or f"{type(error).__name__}: {str(error).strip()[:20]}" in stored else 3
    print("the candidate builds")
    return 0
