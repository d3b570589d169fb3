"""An Argo CD in memory, with a simulated clock, for driving the pure core.

world = World(shards=3, moves={"maxPerInterval": 1})
world.add("a", apps=30, shard=0, ours=True)
world.run(120)                      # decide whenever the operator would, for two minutes
assert world.shards() == {"a": 0} and world.cluster("a").waiting is None
"""

import itertools
import uuid
from collections import Counter

import msgspec
from msgspec.structs import replace

from ballast.decide import decide
from ballast.decide.clusters import Cache
from ballast.demo.argocd import STOCK_SETTINGS, pod_ip
from ballast.discovery.configmaps import ConfigMap
from ballast.discovery.inventory import Inventory
from ballast.discovery.wire import go_integer
from ballast.model.fleet import Strategy
from ballast.model.history import History
from ballast.model.names import PREFIX, REPLICAS_VARIABLE
from ballast.model.objects import (
    App,
    ClusterSecret,
    Container,
    Pod,
    Policy,
    Ref,
    Route,
    Variable,
    Workload,
)
from ballast.model.policy import PolicySpec
from ballast.model.snapshot import Sample, Scrape
from ballast.model.stored import HISTORY, STATE
from ballast.whatif.fleet import fleet_of
from ballast.whatif.plan import make_plan
from ballast.whatif.survey import survey

START = 1_800_000_000.0
CONTROLLER = "argocd-application-controller"
UNPACED = {"maxPerInterval": 1000, "cooldownSeconds": 0, "settleSeconds": 0, "pinsPerSecond": 1000}


def server_of(name):
    return f"https://{name}.invalid"


def edited(app, **fields):
    """The Application with other values, of its own fields or of its traits."""
    own = {name: fields.pop(name) for name in App.__struct_fields__ if name in fields}
    return replace(app, **own, traits=replace(app.traits, **fields))


def _merged(old, new):
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


def _container(count):
    """Wired to Argo CD's ConfigMaps as the stock manifests are."""
    env = {} if count is None else {REPLICAS_VARIABLE: Variable(str(count))}
    env |= {name: Variable(None, *source) for name, source in STOCK_SETTINGS.items()}
    return Container(env=env, has_env=True, version=(3, 5, 1))


class World:
    def __init__(self, shards=3, **spec):
        self.now = START
        self.inventory = Inventory("argocd", lambda: self.now)
        self.scrapes, self.refusals, self.overrides, self.written = {}, {}, (), {}
        # Everything so far: (time, cluster's server, value), Landed records and Notices.
        self.writes, self.landed, self.notices, self.nudges = [], [], [], []
        # By server: makes the Refusal that its patches meet, from the time.
        self.refusing = {}
        self.resize_refusal = self.applications_forbidden = None
        self.decision, self.cache, self.claims_pending = None, Cache(), False
        # The seconds from a decision until its writes land, and what happens in between.
        self.write_delay, self.meanwhile = 0, lambda: None
        self._spec, self._serial, self.policy_uid = {}, itertools.count(1), "policy-uid"
        self.set_policy(**spec)
        self.edit_workload(replicas=shards, variable=shards)
        for shard in range(shards):
            self.start_pod(shard)

    # The policy and Argo CD's settings

    def set_policy(self, **spec):
        """Merged into the spec so far, with the CRD's own field names."""
        self._spec = _merged(self._spec, spec)
        ref = Ref("ShardPolicy", "default", self.policy_uid)
        parsed = msgspec.convert(self._spec, PolicySpec)
        self.inventory.policies.put("default", Policy(ref, next(self._serial), START, parsed))

    def configure(self, configmap, data, edited_at=0):
        """By default, as if it had been so before the pods started."""
        edits = dict.fromkeys(data, edited_at)
        self.inventory.configmaps.put(configmap, ConfigMap(data, edited_at=edits))

    # The controller

    @property
    def workload(self):
        return self.inventory.statefulsets.get(CONTROLLER)

    def edit_workload(self, replicas, variable):
        """A new revision of the StatefulSet, unless only the replicas change. No pod changes."""
        generation = self.workload.generation + 1 if self.workload else 1
        ref, revision = Ref("StatefulSet", CONTROLLER), f"revision-{generation}"
        if (
            self.workload
            and self.workload.container.env == _container(variable).env
            and replicas != self.workload.replicas
        ):
            revision = self.workload.update_revision
        workload = Workload(ref, generation, replicas, {}, _container(variable))
        self.inventory.statefulsets.put(CONTROLLER, replace(workload, update_revision=revision))

    def pod(self, shard):
        return self.inventory.pods.get(f"{CONTROLLER}-{shard}")

    def start_pod(self, shard, ready=True):
        """From the current template, in place of any that is there."""
        name, workload = f"{CONTROLLER}-{shard}", self.workload
        labels = {"controller-revision-hash": workload.update_revision}
        pod = Pod(name, f"pod-{next(self._serial)}", labels, workload.container)
        self.inventory.pods.put(name, replace(pod, created_at=self.now, started_at=self.now))
        self.set_pod(shard, ready, addresses=(pod_ip(shard),))

    def set_pod(self, shard, ready=True, crash="", **fields):
        pod = self.pod(shard)
        fields |= {"ready": ready, "unready_at": None if ready else pod.unready_at or self.now}
        if crash:
            ran = self.now - pod.started_at
            # As the kubelet shows it: the run that crashed began with a restart, and was short.
            looping = bool(pod.restarts) and ran < 1800
            crashed = {"crash": crash, "crashed_at": self.now, "killed": crash == "OOMKilled"}
            restarted = {"started_at": self.now, "restarts": pod.restarts + 1}
            fields = crashed | restarted | {"run_seconds": ran, "crashes_often": looping} | fields
        self.inventory.pods.put(pod.name, replace(pod, **fields))

    def delete_pod(self, shard):
        self.inventory.pods.put(f"{CONTROLLER}-{shard}", None)

    def ordinals(self):
        return sorted(int(name.rpartition("-")[2]) for name in self.inventory.pods)

    def roll_one(self):
        """One step in a StatefulSet's order. False if there is nothing left to do."""
        workload, present = self.workload, self.ordinals()
        missing = [shard for shard in range(workload.replicas) if shard not in present]
        revisions = {n: self.pod(n).labels["controller-revision-hash"] for n in present}
        old = [shard for shard in present if revisions[shard] != workload.update_revision]
        if missing:
            self.start_pod(missing[0])
        elif present and present[-1] >= workload.replicas:
            self.delete_pod(present[-1])
        elif old:
            self.delete_pod(old[-1])
        else:
            return False
        return True

    def scale(self, shards):
        """Replicas and the variable together, and the whole rollout, with no decision between."""
        self.edit_workload(shards, shards)
        while self.roll_one():
            pass

    def scrape(self, claims):
        """The pods' metrics, from the clusters that each shard claims."""
        for shard, names in claims.items():
            servers = frozenset(self.inventory.secrets[name].server for name in names)
            self.scrapes[self.pod(shard).name] = Scrape(Sample(claimed=servers), self.now)

    # Clusters

    def add(self, name, apps=0, shard=None, ours=False, server="", settings=None, **fields):
        """`ours`: Ballast wrote the shard. `settings`: annotations, without the prefix."""
        uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{name}/{next(self._serial)}"))
        secret = ClusterSecret(name, uid, server or server_of(name), name, **fields)
        self.inventory.secrets.put(name, secret)
        self.set_shard(name, shard, "ballast" if ours else "kubectl-edit")
        self.annotate(name, settings or {})
        if apps:
            self.set_apps(name, apps)

    def add_all(self, apps, shard=None, ours=True):
        for name, count in apps.items():
            self.add(name, count, shard.get(name) if isinstance(shard, dict) else shard, ours)

    def edit(self, name, **fields):
        self.inventory.secrets.put(name, replace(self.inventory.secrets[name], **fields))

    def annotate(self, name, settings):
        """Replaces the cluster's annotations."""
        self.edit(name, annotations={PREFIX + key: str(text) for key, text in settings.items()})

    def set_shard(self, name, value, manager="kubectl-edit"):
        text = None if value is None else str(value)
        managers = () if value is None else (manager,)
        self.edit(name, shard_text=text, shard=go_integer(text), shard_managers=managers)
        if manager != "ballast":
            self.edit(name, other_writer=manager)

    def remove(self, name):
        self.set_apps(name, 0)
        self.inventory.secrets.put(name, None)

    def _app_keys(self, name):
        return [key for key in self.inventory.apps if key.startswith(f"argocd/{name}/")]

    def set_apps(self, name, count, server="", resources=0):
        """`server` is for a cluster without a Secret."""
        keys = self._app_keys(name)
        for key in keys[count:]:
            self.inventory.apps.put(key, None)
        for _ in range(count - len(keys)):
            route = Route("argocd", "default", server or self.inventory.secrets[name].server, "")
            app = App(route, "default", self.now, self.now - 1, resources)
            self.inventory.apps.put(f"argocd/{name}/{next(self._serial)}", app)

    def edit_apps(self, name, count=None, **fields):
        apps = self.inventory.apps
        for key in self._app_keys(name)[:count]:
            apps.put(key, edited(apps.get(key), **fields))

    def reconcile(self, *names):
        """One Application of each cluster, or of every cluster, is reconciled now."""
        for name in names or list(self.inventory.secrets):
            self.edit_apps(name, 1, reconciled_at=self.now // 1, comparison_failed=False)

    # The operator

    @property
    def state(self):
        return self.inventory.configmaps.get(STATE.configmap, ConfigMap()).state

    def save(self, state):
        """Through the stored format, as if the operator restarted after every decision."""
        stored = STATE.encode(state)
        state = STATE.decode(stored["data"] | stored["binaryData"])
        self.inventory.configmaps.put(STATE.configmap, ConfigMap(state=state))

    @property
    def history(self):
        return self.inventory.configmaps.get(HISTORY.configmap, ConfigMap()).history or History()

    def copy_history(self):
        """As the publisher does."""
        if (
            self.state
            and self.state.entries
            and self.state.entries[-1].serial > self.history.serial
        ):
            history = self.history.plus(self.state.entries)
            self.inventory.configmaps.put(HISTORY.configmap, ConfigMap(history=history))

    def snapshot(self):
        return replace(
            self.inventory.snapshot(),
            scrapes=self.scrapes,
            refusals=self.refusals,
            resize_refusal=self.resize_refusal,
            applications_forbidden=self.applications_forbidden,
            overrides=self.overrides,
            written=self.written,
            claims_pending=self.claims_pending,
        )

    def decide(self):
        return decide(self.snapshot(), self.now, self.cache)

    def step(self, crash_after=None):
        """One decision, carried out. With `crash_after`, only that many Secrets are written."""
        self.decision = decision = self.decide()
        decided_at, seen = self.now, dict(self.inventory.secrets)
        if decision.state is not None:
            self.save(decision.state)
        self.landed += decision.landed
        self.notices += decision.notices
        self.written = {}
        if decision.writes:
            self.now += self.write_delay
            self.meanwhile()
        patches = [(write, name) for write in decision.writes for name in write.secrets]
        failed = set(self.refusing)
        for write, name in patches[:crash_after]:
            # A patch names the version that the decision saw.
            if self.inventory.secrets.get(name) != seen[name]:
                failed.add(write.server)
            if write.server in self.refusing:
                self.refusals[write.server] = self.refusing[write.server](self.now)
            elif write.server not in failed:
                self.set_shard(name, write.shard, "ballast")
                self.writes.append((self.now, write.server, write.shard))
        if crash_after is None:
            self.written = {w.server: decided_at for w in decision.writes if w.server not in failed}
            self.copy_history()
            self.nudges += decision.nudges
            for key in decision.nudges:
                self.inventory.apps.put(key, edited(self.inventory.apps.get(key), refreshing=True))
            for each in decision.application_moves:
                app = self.inventory.apps.get(each.application)
                self.inventory.apps.put(
                    each.application, edited(app, owner=each.after, refreshing=True)
                )
            if decision.scale:
                self.edit_workload(decision.scale.shards, decision.scale.variable)
        for server in self.written:
            self.refusals.pop(server, None)
        return decision

    def run(self, seconds=0, reconciling=True, each=None):
        """Decide now, and again only when the operator would wake, until `seconds` have passed.

        With `reconciling`, Argo CD reconciles every cluster each minute. `each` is called after
        every decision.
        """
        end, repeats = self.now + seconds, 0
        while True:
            decision = self.step()
            if each:
                each()
            if (
                decision.writes
                or decision.scale
                or decision.application_moves
                or decision.wake_at <= self.now
            ):
                repeats += 1
                assert repeats < 200, "the operator never comes to rest"
                continue
            if self.now >= end:
                return decision.report
            tick = self.now + 60 if reconciling else end
            self.now, repeats = min(decision.wake_at, tick, end), 0
            if reconciling and self.now == tick:
                self.reconcile()

    # Reading back

    @property
    def report(self):
        return self.decision.report

    def fleet_and_plan(self):
        """What `ballast snapshot` and `ballast plan` would print now."""
        assessment = survey(snapshot := self.snapshot(), self.now).assessment
        fleet = fleet_of(assessment, snapshot)
        return fleet, make_plan(fleet, Strategy.BALLAST, targets=assessment.targets)

    def cluster(self, name):
        (found,) = self.report.clusters_named(name)
        return found

    def problems(self, reason):
        return [str(problem) for problem in self.report.problems if problem.reason == reason]

    def said(self, reason):
        return [notice.message for notice in self.notices if notice.reason == reason]

    def moves(self):
        return [landed.intent for landed in self.landed if landed.intent.moves]

    def shards(self):
        return {name: secret.shard for name, secret in self.inventory.secrets.items()}

    def loads(self):
        """Applications on each shard, by the Secrets."""
        loads = Counter()
        for name, shard in self.shards().items():
            loads[shard] += len(self._app_keys(name))
        return loads


def even(shards, each=2, **spec):
    """A settled fleet of equal clusters: c0 on shard 0, c1 on shard 1, and so on in turn."""
    world = World(shards, **spec)
    for number in range(shards * each):
        world.add(f"c{number}", apps=5, shard=number % shards, ours=True)
    world.run()
    return world
