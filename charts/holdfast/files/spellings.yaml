# What the chart checks at install. Each pattern allows at least what Holdfast itself accepts.
size: &size
  pattern: '\+?[0-9.]+ *(([KMGTPE]i|[kMGTPE]|)B?|KB|[eE]\+?[0-9]+)'
  expected: a size such as 10Gi, 500M or 1.5G
duration: &duration
  pattern: '0|([0-9.]+ *[smhdwy][a-z]* *)+'
  expected: a duration such as 90s, 5m or 7d
reserve:
  pattern: '\+?0*[0-9]{1,2} *%'
  or: size
  expected: a size such as 10Gi, or a whole percentage below 100
location:
  pattern: '(?i)file *: */[^/].*|lvm *: *(/dev/)?[a-z0-9+_][-a-z0-9+_.]*'
  expected: file:/DIRECTORY or lvm:GROUP
device:
  pattern: '/dev/.*'
  expected: a pattern of paths in /dev, such as /dev/nvme*n1
logLevel:
  pattern: '(?i)error|warn|info|debug'
  expected: one of error, warn, info and debug
digest:
  pattern: 'sha256:[0-9a-f]{64}'
  expected: sha256, a colon and 64 hexadecimal digits

parameters:
  pool: {pattern: '.+', expected: the name of a pool}
  failoverMode: {pattern: '(?i)durability|availability', expected: durability or availability}
  lostAfter: *duration
  fenceAfter: {pattern: '(?i)off', or: duration, expected: '"off" in quotes, or a duration such as 90s'}
  onDrain: {pattern: '(?i)stay|move', expected: stay or move}
  standbyEvery: {pattern: '(?i)off', or: duration, expected: '"off" in quotes, or a duration from 5s'}
  backupRepository: {pattern: '.+', expected: the name of a repository}
  backupEvery: {pattern: '(?i)off', or: duration, expected: '"off" in quotes, or a duration from 10s'}
  backupKeep: {pattern: '\+?0*[1-9][0-9]*', expected: a whole number from 1}
  encryption: {pattern: '(?i)none|luks', expected: none or luks}
  fsType: {pattern: '(?i)ext4|xfs', expected: ext4 or xfs}
  bytesPerInode: *size
  uid: &number {pattern: '\+?[0-9]+', expected: a whole number}
  gid: *number
  mode: {pattern: '(0o)?\+?0*[0-7]{1,4}', expected: 'an octal mode in quotes, such as "0770"'}
  stripes: *number
  stripeSize: *size
  provisioning: {pattern: '(?i)thick|thin', expected: thick or thin}
  readIops: &iops {pattern: '(?i)unlimited', or: size, suffix: /s, expected: 'a number, or unlimited'}
  writeIops: *iops
  readBandwidth: &bandwidth
    {pattern: '(?i)unlimited', or: size, suffix: /s, expected: 'a size per second such as 100Mi, or unlimited'}
  writeBandwidth: *bandwidth
  readAhead: *size
  undeleteWindow: *duration
