# The spec of the MutatingAdmissionPolicy. A Secret's data is base64 here, and CEL cannot decode it.
# The parameter is the ShardPolicy, so its mode counts even while Ballast is down.
paramKind: {apiVersion: ballast.dev/v1alpha1, kind: ShardPolicy}
failurePolicy: Ignore
reinvocationPolicy: IfNeeded
matchConstraints:
  objectSelector:
    matchLabels: {argocd.argoproj.io/secret-type: cluster}
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets]}
matchConditions:
  - name: lacks-a-shard
    expression: >-
      object.metadata.?labels["argocd.argoproj.io/secret-type"].orValue("") == "cluster" &&
      object.?data.?server.orValue("") != "" && object.?data.?shard.orValue("") == ""
  - name: not-on-purpose
    expression: request.?options.?fieldManager.orValue("") != "ballast"
  - name: policy-writes
    expression: >-
      params.?spec.?mode.orValue("Apply") == "Apply" && !params.?spec.?suspend.orValue(false) &&
      !params.?status.?conditions.orValue([]).exists(c, c.reason == "DuplicatePolicy" && c.type == "Ready")
variables:
  - name: old
    expression: 'oldObject == null ? "" : oldObject.?data.?shard.orValue("")'
  - name: isNew
    expression: >-
      oldObject == null || oldObject.?data.?server.orValue("") == "" ||
      oldObject.metadata.?labels["argocd.argoproj.io/secret-type"].orValue("") != "cluster"
  - name: oldManagers
    expression: >-
      oldObject == null ? [] : dyn(oldObject).metadata.?managedFields.orValue([])
      .filter(m, m.?fieldsV1["f:data"]["f:shard"].hasValue() || m.?fieldsV1["f:stringData"]["f:shard"].hasValue())
      .map(m, m.manager)
  # Argo CD ignores a trailing slash. Its encoding depends on the length of what precedes it.
  - name: server
    expression: >-
      [string(object.data.server)].map(s,
      s.endsWith("Lw==") ? s.substring(0, s.size() - 4) :
      s.matches("[AEIMQUYcgkosw048]v$") ? s.substring(0, s.size() - 1) + "=" :
      s.matches("[CSiy]8=$") ? s.substring(0, s.size() - 3) + "AQgw".charAt("CSiy".indexOf(s.charAt(s.size() - 3))) + "==" :
      s)[0]
  - name: marks
    expression: >-
      [object.metadata.?labels["ballast.dev/enabled"].orValue("-"), object.metadata.?annotations["ballast.dev/enabled"].orValue("-")]
      .filter(m, m != "-").map(m, m.trim().lowerAscii())
  - name: switches
    expression: >-
      params.?status.?admission.?switches.orValue([]).filter(s, has(s.name) ?
      s.name == object.metadata.?name.orValue("") || s.encodedName == object.data.?name.orValue("") :
      s.?matchLabels.orValue({}).all(k, k in object.metadata.labels && object.metadata.labels[k] == s.matchLabels[k]))
  - name: enabled
    expression: >-
      variables.marks.size() > 0 ? variables.marks.all(m, m == "true") :
      variables.switches.size() > 0 ? variables.switches[variables.switches.size() - 1].enabled == true :
      !params.?spec.?discovery.?optIn.orValue(false)
  - name: managed
    expression: >-
      params.?status.?admission.hasValue() && variables.enabled && !object.?immutable.orValue(false) &&
      !(variables.server in params.status.admission.optedOut)
  - name: ceiling
    expression: params.?status.?admission.?ceiling.orValue(false)
  # What Ballast wrote is held before the status can tell of it, and under a ceiling even if it opts out.
  - name: holds
    expression: >-
      variables.old != "" && (variables.managed ||
      "ballast" in variables.oldManagers && (variables.ceiling || !("false" in variables.marks)) &&
      !object.?immutable.orValue(false))
  - name: drained
    expression: params.?spec.?shardSettings.orValue([]).filter(d, d.?drain.orValue(false)).map(d, d.shard)
  - name: usable
    expression: params.?status.?admission.?shards.orValue([]).filter(s, s.usable && !(s.shard in variables.drained))
  - name: candidates
    expression: >-
      [variables.usable.filter(s, variables.server in s.servers), variables.usable.filter(s, s.hasRoom), variables.usable]
      .filter(each, each.size() > 0)
  # CEL has no hash. This spreads new servers, and gives two Secrets of one server the same shard.
  - name: draw
    expression: >-
      variables.server.substring(variables.server.size() > 200 ? variables.server.size() - 200 : 0).split("")
      .map(c, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/".indexOf(c) + 2)
      .map(n, n * n * n * 40503 % 65521).sum()
  - name: value
    expression: >-
      variables.holds ? variables.old :
      (variables.isNew || variables.ceiling) && variables.managed && variables.candidates.size() > 0 ?
      string(variables.candidates[0][variables.draw % variables.candidates[0].size()].value) : ""
  # A hand-set value stays a pin, unless whoever set it is the one who drops it.
  - name: isBallasts
    expression: >-
      !variables.holds || "ballast" in variables.oldManagers ||
      request.?options.?fieldManager.orValue("") in variables.oldManagers
  - name: managers
    expression: dyn(object).metadata.?managedFields.orValue([])
  # Whoever wrote an empty value does not own the one that replaces it.
  - name: emptiers
    expression: >-
      ["f:data", "f:stringData"].map(part, variables.managers.transformList(i, m,
      m.manager != "ballast" && m.?fieldsV1[part]["f:shard"].hasValue(),
      "/metadata/managedFields/" + string(i) + "/fieldsV1/" + part + "/f:shard"))
mutations:
  # The field's manager is how Ballast knows its own values, even with no state.
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.value == "" ? [] :
        [JSONPatch{op: "add", path: "/data/shard", value: variables.value}] +
        (!variables.isBallasts ? [] :
        (variables.emptiers[0] + variables.emptiers[1]).map(path, JSONPatch{op: "remove", path: path})) +
        (!variables.isBallasts || variables.managers.exists(m, m.manager == "ballast") ? [] :
        (has(dyn(object).metadata.managedFields) ? [] : [JSONPatch{op: "add", path: "/metadata/managedFields", value: []}]) +
        [JSONPatch{op: "add", path: "/metadata/managedFields/-", value: {
        "manager": dyn("ballast"), "operation": dyn("Update"), "apiVersion": dyn("v1"),
        "fieldsType": dyn("FieldsV1"), "fieldsV1": dyn({"f:data": {"f:shard": {}}})}}])
