import json
import shlex
import shutil

import merges
import pytest


@pytest.fixture
def project(pytester):
    shutil.copy(merges.__file__, pytester.path)
    pytester.makepyfile(
        test_mine="""
        import attncheck, merges, pytest

        @pytest.mark.parametrize("name", ["right", "wrong"])
        def test_merge(check_kernel, name):
            check_kernel("merge_states", getattr(merges, name), cases=12)

        def test_declines(check_kernel):
            def declines(inputs, params):
                raise attncheck.Unsupported("not today")
            check_kernel("merge_states", declines, cases=2, framework="numpy")
        """
    )
    return pytester


def test_outcomes_options_and_replay(project):
    result = project.runpytest_subprocess("--attncheck-seed=7", "--attncheck-cases=9", "--attncheck-shards=2")
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(["*of seed 7*", "attncheck cases: * 9 skipped"])
    again = next(line for line in result.outlines if line.startswith("run the first")).split(": pytest ")[1]
    test, option = shlex.split(again)
    project.runpytest_subprocess(test, option).assert_outcomes(failed=1)
    project.runpytest_subprocess("test_mine.py::test_merge[right]", option).assert_outcomes(passed=1)


def test_a_time_limit_and_known_failures(project):
    entry = {"op": "merge_states", "reason": "ticket 7", "when": {"tokens": {"min": 3}}}
    project.makefile(".json", known=json.dumps({"known_failures": [entry]}))
    result = project.runpytest_subprocess("-k", "wrong", "--attncheck-known-failures=known.json")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["attncheck cases: * failed (* known), *"])
    result = project.runpytest_subprocess("-k", "right", "--attncheck-time=0.001")
    result.stdout.fnmatch_lines(["attncheck cases: 1 passed, 0 failed, *"])
    result = project.runpytest_subprocess("--attncheck-time=1", "--attncheck-cases=1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR


def test_each_shard_writes_its_own_report(project):
    project.makepyfile(
        test_mine="""
        import merges
        def test_merge(check_kernel):
            check_kernel("merge_states", merges.right, cases=4, json="run.json")
        """
    )
    project.runpytest_subprocess("--attncheck-shards=2").assert_outcomes(passed=2)
    shards = [json.loads((project.path / f"run.shard{i}.json").read_text())["shard"] for i in range(2)]
    assert shards == ["0/2", "1/2"]


def test_cases_are_spread_over_xdist(project):
    result = project.runpytest_subprocess("-n", "2", "-k", "right")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["attncheck cases: 12 passed, 0 failed, 0 weak, 0 skipped"])


def test_other_projects_import_nothing_of_ours(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert not {'attncheck', 'numpy'} & sys.modules.keys()")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
