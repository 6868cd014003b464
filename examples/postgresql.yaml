# PostgreSQL on a local disk, with a standby on another node. It needs the Secret `postgres`, with the
# key `password`. See docs/runbooks/postgresql.md.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: database
provisioner: holdfast.csi
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  standbyEvery: 30s
  undeleteWindow: 1d
  # An fsGroup would open the files to the group, and PostgreSQL refuses that.
  uid: "999"
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector: {app: postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999}
      containers:
        - name: postgres
          image: postgres:18
          command:
            - /bin/sh
            - -ec
            - |
              if [ ! -e "$PGDATA" ]; then
                rm -rf /data/new
                initdb -D /data/new -U postgres --pwfile=/secret/password --auth-local=trust --auth-host=scram-sha-256
                echo 'host all all all scram-sha-256' >>/data/new/pg_hba.conf
                sync -f /data
                mv /data/new "$PGDATA"
                sync -f /data
              fi
              exec postgres -k /tmp -c listen_addresses='*'
          env:
            - {name: PGDATA, value: /data/postgres}
            - {name: PGHOST, value: /tmp}
          readinessProbe:
            exec: {command: [pg_isready, -U, postgres]}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secret, mountPath: /secret}
      volumes:
        - {name: secret, secret: {secretName: postgres}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: database
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
