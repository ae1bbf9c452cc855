"""Shows that the candidate in this folder does not build. It needs only torch, and what the two models import.

    python show.py

Exit status: 1 it does not build, 0 it does, 3 the run went wrong in another way.
"""

import sys
import traceback

from kernelvet.counterexample.show import HERE, load, settings
from kernelvet.counterexample.show_task import models_of


def main() -> int:
    models_of([load(HERE / "reference.py", "Model")], 1)
    try:
        models_of([load(HERE / "candidate.py", settings["entry"])], 1)
    except Exception:
        traceback.print_exc(-1, sys.stdout, chain=False)
        return 1
    print("the candidate builds")
    return 0
