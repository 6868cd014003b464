# Prometheus rules. They expect each agent's series to have the label `node`.
groups:
  - name: holdfast
    rules:
      - alert: HoldfastPoolUnavailable
        expr: holdfast_pool_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The pool {{ $labels.pool }} on {{ $labels.node }} cannot be read.
          description: Its disk is probably not mounted. `kubectl holdfast pools` says why.
      - alert: HoldfastPoolLeftTheSettings
        expr: holdfast_unconfigured_pools > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A pool on {{ $labels.node }} holds volumes, but is no longer in the settings.
          description: Its location is probably mistyped. `kubectl holdfast doctor` gives the old one.
      - alert: HoldfastPoolUnhealthy
        expr: holdfast_pool_healthy == 0 and holdfast_pool_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The pool {{ $labels.pool }} on {{ $labels.node }} is unhealthy.
          description: "`kubectl holdfast pools` gives the cause and the fix."
      - alert: HoldfastPoolReserveIsRunningOut
        expr: holdfast_pool_free_bytes < holdfast_pool_reserve_bytes / 2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Less than half of the reserve of {{ $labels.pool }} on {{ $labels.node }} is left.
          description: Writes to thin volumes fail once it is gone. Free space on that disk.
      - alert: HoldfastPoolAlmostFull
        expr: holdfast_pool_available_bytes < holdfast_pool_size_bytes * 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} on {{ $labels.node }} has little room for new or larger volumes.
          description: Add a disk, or delete volumes, snapshots or what is in quarantine.
      - alert: HoldfastVolumeUnhealthy
        expr: holdfast_volume_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The volume {{ $labels.volume }} on {{ $labels.node }} has a problem.
          description: "`kubectl holdfast volumes` names its claim, the problem and the fix."
      - alert: HoldfastVolumeUnprotected
        expr: holdfast_volume_protected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The volume {{ $labels.volume }} on {{ $labels.node }} asks for a standby, and has none with a commit.
          description: Its data would be lost with its node. `kubectl holdfast volumes` says why.
      - alert: HoldfastStandbyIsBehind
        expr: holdfast_volume_standby_lag_seconds > 2 * holdfast_volume_standby_interval_seconds + 20
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The standby of {{ $labels.volume }} on {{ $labels.node }} is {{ $value }} seconds behind.
          description: Those writes would be lost with the node. `kubectl holdfast volumes` says why.
      - alert: HoldfastBackupIsOverdue
        expr: holdfast_volume_backup_age_seconds > 2 * holdfast_volume_backup_interval_seconds + 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The last good backup of {{ $labels.volume }} on {{ $labels.node }} is {{ $value }} seconds old.
          description: Later writes would be lost with the node. `kubectl holdfast volumes` says why.
      - alert: HoldfastCallsFail
        expr: sum by (node, method) (rate(holdfast_csi_calls_total{code="Internal"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing on {{ $labels.node }}."
          description: The agent's log has the cause. Check the disk.
      - alert: HoldfastOrphanedMounts
        expr: holdfast_orphaned_volumes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Kubelet on {{ $labels.node }} has forgotten volumes that are still mounted.
          description: "`kubectl holdfast doctor` gives the evidence and the remedy."
      - alert: HoldfastHasNoLeader
        expr: absent(holdfast_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller is making, moving or deleting volumes.
          description: Mounted volumes are not affected. Check the controller's Pods.
      - alert: HoldfastAgentUnreachable
        expr: max(holdfast_controller_agents - holdfast_controller_connected_agents) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The controller cannot reach {{ $value }} of the agents.
          description: "`kubectl holdfast pools` names their nodes."
      - alert: HoldfastVolumesWithoutPV
        expr: max(holdfast_controller_volumes_without_pv) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} volumes have lost their PVs, and are kept."
          description: "`kubectl holdfast adopt --dry-run` lists them."
