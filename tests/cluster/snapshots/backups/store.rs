//! The repository `default` of the lab's chart, on an S3 server with a private authority.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::lab::{Lab, check, eventually, text};
use crate::s3::{SECRETS, Server};

pub struct Store<'a> {
    lab: &'a Lab,
    location: String,
    authority: PathBuf,
    _server: Server,
}

impl<'a> Store<'a> {
    pub fn start(lab: &'a Lab, home: &Path) -> Self {
        // The API server has the same address, so its certificate will do.
        let keys = PathBuf::from(lab.run("exec control printenv KUBECONFIG")).with_file_name("");
        fs::create_dir_all(home.join("certs")).unwrap();
        fs::copy(keys.join("apiserver.crt"), home.join("certs/public.crt")).unwrap();
        fs::copy(keys.join("apiserver.key"), home.join("certs/private.key")).unwrap();
        let api = lab.run("kubectl config view -o jsonpath={.clusters[0].cluster.server}");
        let store = Self {
            lab,
            location: format!("s3:{}/backups/lab", api.replace(":6443", ":9000")),
            authority: keys.join("ca.crt"),
            _server: Server::start(&std::env::var("KUBE_LAB_NAME").unwrap(), home),
        };
        store.set_password(SECRETS[0].1);
        store
    }

    /// Returns when the agents have the new Secret.
    pub fn set_password(&self, password: &str) {
        let authority = fs::read_to_string(&self.authority).unwrap();
        let mut data = json!({"RESTIC_REPOSITORY": self.location, "ca.crt": authority});
        SECRETS.into_iter().for_each(|(key, value)| data[key] = value.into());
        data["RESTIC_PASSWORD"] = password.into();
        let metadata = json!({"name": "backups", "namespace": "holdfast"});
        self.lab.apply(&[
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
        ]);
        let agents = self.lab.list("pods -n holdfast -l app.kubernetes.io/component=node");
        agents.iter().for_each(|pod| self.wait_for_secret(pod, &data));
    }

    fn wait_for_secret(&self, pod: &Value, data: &Value) {
        let [name, uid] = ["name", "uid"].map(|key| text(&pod["metadata"][key]));
        let read = format!(
            "cd /var/lib/kubelet/pods/{uid}/volumes/*secret/backup-*; cat RESTIC_PASSWORD ca.crt"
        );
        let wanted = [text(&data["RESTIC_PASSWORD"]), text(&data["ca.crt"]).trim()].concat();
        eventually(|| {
            // Kubelet would otherwise take a minute to look at the Pod again.
            let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis();
            self.lab
                .run(&format!("kubectl -n holdfast annotate --overwrite pod {name} nudged={now}"));
            let found = self
                .lab
                .try_run(&["exec", text(&pod["spec"]["nodeName"]), "sh", "-ec", &read], "")?;
            check(found == wanted, "the Secret is not mounted")
        });
    }

    pub fn assert_restic_finds_it_whole(&self) {
        self.restic("check --read-data");
    }

    /// Runs stock restic. The words may go on with a pipe.
    pub fn restic(&self, words: &str) -> String {
        let variables = SECRETS.map(|(key, value)| format!("{key}={value}")).join(" ");
        let script = format!(
            "env -i {variables} AWS_EC2_METADATA_DISABLED=true {} --no-cache --no-lock -r {} --cacert {} {words}",
            std::env::var("HOLDFAST_TEST_RESTIC").unwrap(),
            self.location,
            self.authority.display()
        );
        self.lab.try_run(&["exec", "control", "sh", "-ec", &script], "").unwrap()
    }
}
