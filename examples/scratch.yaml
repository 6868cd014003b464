# Scratch space with a hard size, which comes and goes with its Pod.
apiVersion: v1
kind: Pod
metadata:
  name: scratch
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
  containers:
    - name: build
      image: busybox:1.37
      command: [/bin/sh, -ec, "dd if=/dev/zero of=/scratch/output bs=1M count=16; df -h /scratch"]
      volumeMounts:
        - {name: scratch, mountPath: /scratch}
  volumes:
    - name: scratch
      ephemeral:
        volumeClaimTemplate:
          spec:
            storageClassName: holdfast
            accessModes: [ReadWriteOnce]
            resources:
              requests: {storage: 1Gi}
