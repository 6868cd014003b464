# The chart's defaults in its first release, which `helm upgrade --reuse-values` keeps in place of today's.
image:
  repository: localhost/holdfast
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/holdfast-node
ioCgroup: /sys/fs/cgroup/kubepods.slice
logLevel: info
pools:
  default:
    location: file:/var/lib/holdfast
    reserve: 20%
nodeGroups: []
node:
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
controller:
  replicas: 2
  certificateLifetime: 24h
  orphanGracePeriod: 10m
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}
storageClass:
  create: true
  name: holdfast
  isDefault: false
  reclaimPolicy: Delete
  parameters: {}
availabilityClass:
  create: true
  name: holdfast-availability
  isDefault: false
  reclaimPolicy: Delete
  parameters:
    failoverMode: availability
mountRecovery:
  enabled: true
  gracePeriod: 2m
  drivers: []
admission:
  enabled: true
  denyMissingClaims: true
  requireAcceptance: false
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  labels: {}
