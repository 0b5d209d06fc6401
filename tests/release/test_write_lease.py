"""The lease that keeps publishers apart, and the choice of the releases that --keep leaves."""

import itertools
import threading
import time
from types import SimpleNamespace

import pytest

from buildtool.errors import PublishError
from buildtool.net import write_lease
from buildtool.release.oci.lease_tags import LeaseTags
from buildtool.release.publishing import pruning


class Tags:
    """A registry's tags. `step` is called before each request for one."""

    def __init__(self, digests, step=lambda: None):
        self.digests, self.step = digests, step

    def put_blob(self, blob, content):
        pass

    def put_manifest(self, tag, encoded):
        self.step()
        self.digests[tag] = encoded.descriptor.digest

    def find_digest(self, tag):
        self.step()
        return self.digests.get(tag)


def count_winners(order):
    """Let two runs try for the lease, with their four requests each in this order."""
    digests, tokens = {}, []
    may_go, has_stopped = [threading.Semaphore(0), threading.Semaphore(0)], threading.Semaphore(0)

    def try_for_it(number):
        def step():
            has_stopped.release()
            may_go[number].acquire()

        tokens.append(LeaseTags(Tags(digests, step)).try_take(None))
        ended.add(number)
        has_stopped.release()

    ended = set()
    for number in (0, 1):
        threading.Thread(target=try_for_it, args=(number,), daemon=True).start()
        has_stopped.acquire()
    for number in order:
        if number not in ended:
            may_go[number].release()
            has_stopped.acquire()
    assert len(tokens) == 2
    return sum(token is not None for token in tokens)


def test_two_runs_never_both_win_in_any_order_of_their_requests():
    orders = set(itertools.permutations([0, 1] * 4))
    assert len(orders) == 70
    assert {count_winners(order) for order in orders} == {0, 1}


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_run_that_was_slow_reads_again_only_if_its_lease_was_taken_over(clock, is_taken_over):
    record = LeaseTags(Tags({}))
    lease, steps = write_lease.WriteLease(record, "the place"), []

    @write_lease.restarted_for_lease
    def publish():
        with lease.hold_if_needed():
            steps.append("read")
            if steps == ["read", "read"]:
                time.sleep(100)
                if is_taken_over:
                    record.free(record.try_take(record.read()))
            lease.require()
            steps.append("write")

    publish()
    assert steps == ["read"] * (3 if is_taken_over else 2) + ["write"]
    assert record.read() is None


def test_a_registry_that_never_shows_a_new_tag_is_not_waited_for_for_ever():
    tags = Tags({})
    tags.step = tags.digests.clear
    lease = write_lease.WriteLease(LeaseTags(tags), "the place")

    @write_lease.restarted_for_lease
    def publish():
        with lease.hold_if_needed():
            lease.require()

    with pytest.raises(PublishError) as failure:
        publish()
    assert failure.value.id == "lease-not-obtained"


def test_pruning_keeps_the_last_of_each_kind_the_last_verified_and_any_that_failed():
    def entry(name, arch="86", verdict="unverified"):
        facts = {
            "recipe": "r",
            "requires": SimpleNamespace(machine="x86_64"),
            "verified": verdict == "identical",
        }
        return SimpleNamespace(name=name, arch=arch, verdict=verdict, **facts)

    entries = [entry("a", "89"), entry("b", verdict="identical"), entry("c", verdict="differs")]
    entries += [entry("d", verdict="identical"), entry("e"), entry("f"), entry("g")]
    assert [kept.name for kept in pruning.choose_kept_entries(entries, 2)] == list("acdfg")
