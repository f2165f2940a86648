"""Runs groups of rdma-core's own tests, and compares each outcome with a list.

Usage: run.py FAMILY 'GROUP...' [ARGUMENT OF THE TESTS...], in the folder that holds `tests`.

The list is common.txt and FAMILY.txt. A line of it is `skipped|failed PATTERN MESSAGE`. Every test
that it does not name must pass, and every test that it names must end as it says and with that
message, so that the list stays true. A test that draws lots can be `passed|skipped`.
"""

import collections
import fnmatch
import importlib
import os
import random
import sys
import time
import types
import unittest


def read_list(name):
    with open(os.path.join(os.path.dirname(__file__), f"{name}.txt")) as file:
        lines = [line.split(None, 2) for line in file if line.strip() and line[0] != "#"]
    return [(outcome, pattern, message.strip()) for outcome, pattern, message in lines]


def load(groups):
    # The package's own `__init__` would import every group, which takes long under emulation.
    package = sys.modules["tests"] = types.ModuleType("tests")
    package.__path__ = [os.path.abspath("tests")]
    sys.path += package.__path__
    importlib.import_module("args_parser").parser.parse_args()
    for group in groups:
        module = importlib.import_module(f"tests.test_{group}")
        for suite in unittest.defaultTestLoader.loadTestsFromModule(module):
            # A group that imports another's class does not own its tests.
            yield from (test for test in suite if type(test).__module__ == module.__name__)


def run(test):
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    if result.skipped:
        return "skipped", result.skipped[0][1]
    return "passed", ""


def main():
    listed = read_list(sys.argv.pop(1)) + read_list("common")
    groups = sys.argv.pop(1).split()
    counts, surprises = collections.Counter(), []
    for test in list(load(groups)):
        name, start = test.id().removeprefix("tests.test_"), time.monotonic()
        # These toss a coin for whether to give creation flags, even empty ones, which libibverbs
        # refuses for some providers. A family can name a seed with which they give none.
        seed = os.environ.get("QP_SEED") if name.startswith("qp.") else None
        random.seed(seed and int(seed))
        outcome, detail = run(test)
        entries = (entry for entry in listed if fnmatch.fnmatchcase(name, entry[1]))
        expected, _, message = next(entries, ("passed", "", ""))
        print(f"{outcome:7} {time.monotonic() - start:5.1f} s {name} {detail}", flush=True)
        counts[outcome] += 1
        if outcome not in expected.split("|") or (outcome != "passed" and message not in detail):
            last_line = detail.strip().rpartition("\n")[2]
            surprises.append(f"{name} {outcome} ({last_line}), but should have {expected} {message}")
    print("summary:", ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "skipped", "failed")))
    sys.exit("\n".join(surprises) or (0 if counts["passed"] else "no test passed"))


if __name__ == "__main__":
    main()
