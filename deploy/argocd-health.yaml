# Teaches Argo CD the health of a ShardPolicy. It is a patch for argocd-cm. Applying it makes every
# controller pod drop and rebuild all its caches, so choose a quiet time:
#   kubectl patch configmap argocd-cm -n argocd --patch-file deploy/argocd-health.yaml
data:
  resource.customizations.health.ballast.dev_ShardPolicy: |
    local status, is = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do
      is[condition.type] = condition
    end
    if is.Ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for Ballast to read this policy."}
    end
    if is.Ready.status ~= "True" then
      return {status = "Degraded", message = is.Ready.message}
    end
    if is.Degraded ~= nil and is.Degraded.status == "True" then
      return {status = "Degraded", message = is.Degraded.message}
    end
    if is.Ready.reason == "Suspended" then
      return {status = "Suspended", message = is.Ready.message}
    end
    -- Pending moves can wait for hours, and must not hold up a sync wave.
    return {status = "Healthy", message = (is.Balanced or is.Ready).message}
