"""Rules that cannot hold are refused, and no password is repeated."""

import pytest

from ballast.files.contents import read
from ballast.model.messages import BadInput

HEAD = "apiVersion: ballast.dev/v1alpha1\nkind: Fleet\nshards: 2\n"
CLUSTER = "clusters:\n- {name: a, server: 'https://a.invalid', apps: 1%s}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLUSTER % ", allowedShards: [5]", "allowedShards.*no shard 5"),
        (CLUSTER % "" + "shardSettings: [{shard: 5, drain: true}]", "shardSettings.*no shard 5"),
        (CLUSTER % "" + "---\nkind: ShardPolicy\n", "both a Fleet and a ShardPolicy"),
        (CLUSTER % "" + HEAD, "Put --- between documents"),
        (CLUSTER % ", token:hunter2, token:hunter2", "a key appears twice"),
    ],
)
def test_the_cause_is_named(text, cause):
    with pytest.raises(BadInput, match=cause):
        read((HEAD + text).encode())


def test_a_password_in_a_server_url_is_dropped():
    fleet = read((HEAD + CLUSTER.replace("//", "//admin:hunter2@") % "").encode())
    assert "hunter2" not in repr(fleet) and fleet.clusters[0].server.endswith("@a.invalid")
