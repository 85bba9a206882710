"""Runs kcp's end-to-end tests directly and through vwproxy, and compares their outcomes.

run.sh starts the servers and calls this. A test is named `<package>/<test>[/<subtest>]`.
"""

import argparse
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# Of a whole run's tests and subtests. A server that is set up wrongly would otherwise leave nothing to compare.
MIN_DIRECT_PASSES = 70
PACKAGE_TIMEOUT_SECONDS = 300
PARALLEL_TESTS = 4
# These listen on every interface, for a webhook or for a kcp of their own, so they are never started.
NOT_RUN = [
    "TestAPIBindingMutatingWebhook",
    "TestAPIBindingValidatingWebhook",
    "TestMutatingWebhookInWorkspace",
    "TestValidatingWebhookInWorkspace",
    "TestAPIExportEndpointSliceWithPartitionPrivate",
    "TestWorkspaceController/add_a_shard_after_a_workspace_is_unschedulable",
]
STARTED = re.compile(r"^=== RUN +(\S+)$", re.MULTILINE)
ENDED = re.compile(r"^ *--- (PASS|FAIL|SKIP): (\S+) \(", re.MULTILINE)
# A row of a table in docs/compatibility.md: | `<test>` | <why> |
EXPLAINED = re.compile(r"^\| `(\S+/Test\S+)` \| \w.+ \|$", re.MULTILINE)

Outcomes = dict[str, str]


def parse(package: str, output: str) -> Outcomes:
    """A test that started and has no verdict, as after a panic or a timeout, has failed."""
    outcomes = dict.fromkeys(STARTED.findall(output), "FAIL")
    outcomes.update((name, verdict) for verdict, name in ENDED.findall(output))
    return {f"{package}/{name}": verdict for name, verdict in outcomes.items()}


def having(verdict: str, outcomes: Outcomes) -> set[str]:
    return {name for name, outcome in outcomes.items() if outcome == verdict}


@dataclass
class Package:
    name: str
    binary: Path
    folder: Path
    logs: Path

    def tests(self) -> set[str]:
        listed = subprocess.check_output([self.binary, "-test.list=^Test"], text=True, timeout=60)
        return {f"{self.name}/{test}" for test in listed.split() if test not in NOT_RUN}

    def run(self, tests: set[str], kubeconfig: Path, label: str) -> Outcomes:
        """Runs these tests, and the whole test of each subtest among them."""
        if not tests:
            return {}
        names = sorted({test.removeprefix(f"{self.name}/").split("/")[0] for test in tests})
        command = [
            str(self.binary),
            f"--kcp-kubeconfig={kubeconfig}",
            "-v=0",
            "-test.v",
            f"-test.run=^({'|'.join(names)})$",
            f"-test.skip={'|'.join(NOT_RUN)}",
            f"-test.parallel={PARALLEL_TESTS}",
            f"-test.timeout={PACKAGE_TIMEOUT_SECONDS}s",
        ]
        # With this PATH, a test that wants a kcp of its own finds no program to start.
        environment = dict.fromkeys(["PATH", "HOME", "TMPDIR"], str(self.folder))
        log = self.logs / f"{self.name.replace('/', '-')}.{label}.log"
        with log.open("w") as stdout, log.with_suffix(".stderr").open("w") as stderr:
            subprocess.run(
                command, cwd=self.folder, env=environment, stdout=stdout, stderr=stderr, check=False
            )
        return parse(self.name, log.read_text(errors="replace"))


def run_twice(
    package: Package, tests: set[str], explained: set[str], direct: Path, proxied: Path
) -> tuple[Outcomes, Outcomes]:
    """kcp's tests race with its controllers, so one that fails gets a second attempt, on either side."""

    def second_attempt(outcomes: Outcomes, failed: set[str], kubeconfig: Path, label: str) -> None:
        for name in sorted(having("PASS", package.run(failed, kubeconfig, f"{label}-again"))):
            if outcomes.get(name) != "PASS":
                print(f"Passed at the second attempt ({label}): {name}")
                outcomes[name] = "PASS"

    directly = package.run(tests, direct, "direct")
    second_attempt(directly, having("FAIL", directly), direct, "direct")
    passed = having("PASS", directly)
    through = package.run(passed, proxied, "proxied")
    second_attempt(through, passed - having("PASS", through) - explained, proxied, "proxied")
    return directly, through


def problems(direct: Outcomes, proxied: Outcomes, explained: set[str], is_whole: bool) -> list[str]:
    passed = having("PASS", direct)
    different = passed - having("PASS", proxied)
    found = [f"{name} passes directly, and not through vwproxy" for name in sorted(different - explained)]
    outdated = explained & having("PASS", proxied) | (explained - set(direct) if is_whole else set())
    found += [f"{name} is listed as a difference, and is none" for name in sorted(outdated)]
    minimum = MIN_DIRECT_PASSES if is_whole else 1
    if len(passed) < minimum:
        found.append(f"only {len(passed)} tests pass directly, and at least {minimum} should")
    return found


def counts(direct: Outcomes, proxied: Outcomes) -> str:
    verdicts = Counter(direct.values())
    both = having("PASS", direct) & having("PASS", proxied)
    return (
        f"{verdicts['PASS']} pass directly, {len(both)} of them through vwproxy; "
        f"{verdicts['FAIL']} fail directly, {verdicts['SKIP']} skip themselves"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ["tests", "folder", "logs", "direct", "proxied", "differences"]:
        parser.add_argument(f"--{option}", type=Path, required=True)
    parser.add_argument("pattern", nargs="?", default="")
    options = parser.parse_args()
    options.logs.mkdir(parents=True)
    explained = set(EXPLAINED.findall(options.differences.read_text()))

    direct: Outcomes = {}
    proxied: Outcomes = {}
    found = []
    for binary in sorted(options.tests.rglob("*.test")):
        name = str(binary.relative_to(options.tests).with_suffix(""))
        package = Package(name, binary, options.folder, options.logs)
        tests = {test for test in package.tests() if re.search(options.pattern, test)}
        if options.pattern and not tests:
            continue
        started = time.monotonic()
        directly, through = run_twice(package, tests, explained, options.direct, options.proxied)
        print(f"{name} ({time.monotonic() - started:.0f} s): {counts(directly, through)}", flush=True)
        if not having("PASS", directly):
            found.append(f"no test of {name} passes directly")
        direct |= directly
        proxied |= through

    for label, names in [
        ("Not run, since it would listen beyond loopback", NOT_RUN),
        ("Skips itself", sorted(having("SKIP", direct))),
        ("Fails directly", sorted(having("FAIL", direct))),
        ("A known difference", sorted(explained & having("PASS", direct) - having("PASS", proxied))),
    ]:
        for name in names:
            print(f"{label}: {name}")
    print(f"All tests and subtests: {counts(direct, proxied)}")
    found += problems(direct, proxied, explained, is_whole=not options.pattern)
    for problem in found:
        print(f"FAILED: {problem}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
