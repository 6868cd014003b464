# This copies the files of an unused claim into a new claim of Holdfast's, and compares their
# checksums. See docs/runbooks/another-driver.md, which fills in the words in capitals.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: CLAIM-new
spec:
  storageClassName: holdfast
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: SIZE}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: copy-claim
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: copy
          image: busybox:1.37
          command:
            - /bin/sh
            - -ec
            - |
              set -o pipefail
              sums() { cd "$1"; find . -type f -exec sha256sum {} + | sort >"$2"; }
              cp -a /old/. /new
              sync -f /new
              sums /old /tmp/old
              sums /new /tmp/new
              diff /tmp/old /tmp/new
          volumeMounts:
            - {name: old, mountPath: /old, readOnly: true}
            - {name: new, mountPath: /new}
      volumes:
        - {name: old, persistentVolumeClaim: {claimName: CLAIM}}
        - {name: new, persistentVolumeClaim: {claimName: CLAIM-new}}
