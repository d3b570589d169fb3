from msgspec.structs import replace

from ballast.model.objects import Policy, Ref
from ballast.model.policy import PolicySpec
from ballast.model.status import PolicyStatus
from ballast.operator.wakeup import Echoes

POLICY = Policy(Ref("ShardPolicy", "default"), 1, 0, PolicySpec(), "", PolicyStatus())


def test_a_policy_whose_status_alone_has_changed_is_no_news():
    assert Echoes().heard(replace(POLICY, status=PolicyStatus(shards=3)), POLICY)


def test_a_new_changed_or_deleted_policy_is_news():
    suspended = replace(POLICY, spec=PolicySpec(suspend=True), status=PolicyStatus(shards=3))
    for before, after in ((None, POLICY), (POLICY, suspended), (POLICY, None)):
        assert not Echoes().heard(after, before)
