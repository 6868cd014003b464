apiVersion: v1
kind: Pod
metadata:
  name: workload
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: files
      image: localhost/busybox:lab
      command: [/bin/sleep, "3600"]
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
      volumeMounts:
        - {name: files, mountPath: /data}
    - name: raw
      image: localhost/busybox:lab
      command: [/bin/sleep, "3600"]
      volumeDevices:
        - {name: raw, devicePath: /dev/raw}
  securityContext: {fsGroup: 2000}
  volumes:
    - name: files
      persistentVolumeClaim: {claimName: files}
    - name: raw
      persistentVolumeClaim: {claimName: raw}
