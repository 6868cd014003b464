//! One volume, as an orchestrator drives it.

use std::collections::HashMap;
use std::path::PathBuf;

use tonic::Result;

use super::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use super::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ext4,
    Xfs,
    Block,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Ext4, Self::Xfs, Self::Block];

    pub fn small_size(self) -> i64 {
        if self == Self::Xfs { 300 * MIB } else { 16 * MIB }
    }

    pub fn capability(self, mode: Mode, options: &[&str]) -> VolumeCapability {
        let access_type = match self {
            Self::Block => AccessType::Block(BlockVolume {}),
            _ => AccessType::Mount(MountVolume {
                fs_type: format!("{self:?}").to_lowercase(),
                mount_flags: options.iter().map(ToString::to_string).collect(),
                ..Default::default()
            }),
        };
        let access_mode = Some(AccessMode { mode: mode.into() });
        VolumeCapability { access_type: Some(access_type), access_mode }
    }
}

/// From `a=1 b=2`.
pub fn pairs(text: &str) -> HashMap<String, String> {
    let pair = |word: &str| word.split_once('=').map(|(key, value)| (key.into(), value.into()));
    text.split_whitespace().map(|word| pair(word).unwrap()).collect()
}

pub fn range(required_bytes: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes, limit_bytes: 0 })
}

pub fn request(name: &str, kind: Kind, parameters: &str) -> CreateVolumeRequest {
    CreateVolumeRequest {
        name: name.into(),
        capacity_range: range(kind.small_size()),
        volume_capabilities: vec![kind.capability(Mode::SingleNodeMultiWriter, &[])],
        parameters: pairs(parameters),
        ..Default::default()
    }
}

#[derive(Clone)]
pub struct Claim<'a> {
    pub agent: &'a Agent<'a>,
    pub id: String,
    pub kind: Kind,
    pub capability: VolumeCapability,
    pub staging: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    pub secrets: HashMap<String, String>,
}

impl<'a> Agent<'a> {
    pub fn try_claim(&'a self, request: CreateVolumeRequest, kind: Kind) -> Result<Claim<'a>> {
        Ok(self.claim_for(self.create_volume(request)?.volume.unwrap().volume_id, kind))
    }

    /// For an ext4 volume that the command line made.
    pub fn claim_existing(&'a self, name: &str) -> Claim<'a> {
        self.claim_for(self.node.id_of(name), Kind::Ext4)
    }

    pub fn claim_for(&'a self, id: String, kind: Kind) -> Claim<'a> {
        let directory = self.node.path("kubelet").join(&id);
        std::fs::create_dir_all(directory.join("stage")).unwrap();
        Claim {
            agent: self,
            id,
            kind,
            capability: kind.capability(Mode::SingleNodeMultiWriter, &[]),
            staging: directory.join("stage"),
            target: directory.join("target"),
            read_only: false,
            secrets: HashMap::new(),
        }
    }

    #[track_caller]
    pub fn claim(&'a self, name: &str, kind: Kind, parameters: &str) -> Claim<'a> {
        self.try_claim(request(name, kind, parameters), kind).unwrap()
    }
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().to_owned()
}

impl Claim<'_> {
    /// The same volume for another workload.
    pub fn sibling(&self, name: &str, read_only: bool) -> Self {
        Self { target: self.target.with_extension(name), read_only, ..self.clone() }
    }

    pub fn with(&self, mode: Mode, options: &[&str]) -> Self {
        Self { capability: self.kind.capability(mode, options), ..self.clone() }
    }

    pub fn with_secrets(&self, secrets: &str) -> Self {
        Self { secrets: pairs(secrets), ..self.clone() }
    }

    /// Where a workload keeps its data.
    pub fn data(&self) -> PathBuf {
        if self.kind == Kind::Block { self.target.clone() } else { self.target.join("data") }
    }

    pub fn image(&self) -> PathBuf {
        self.agent.node.image(&self.id)
    }

    /// What a workload would measure.
    pub fn visible_bytes(&self) -> i64 {
        let measure = match self.kind {
            Kind::Block => "blockdev --getsize64 \"$1\"",
            _ => "echo $(($(stat -fc '%b * %S' \"$1\")))",
        };
        sh(measure, &[&self.target]).parse().unwrap()
    }

    pub fn stage_request(&self) -> NodeStageVolumeRequest {
        NodeStageVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            volume_capability: Some(self.capability.clone()),
            secrets: self.secrets.clone(),
            ..Default::default()
        }
    }

    pub fn stage(&self) -> Result<()> {
        self.agent.node_stage_volume(self.stage_request()).map(drop)
    }

    pub fn publish(&self) -> Result<()> {
        let request = NodePublishVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: text(&self.staging),
            target_path: text(&self.target),
            volume_capability: Some(self.capability.clone()),
            secrets: self.secrets.clone(),
            readonly: self.read_only,
            ..Default::default()
        };
        self.agent.node_publish_volume(request).map(drop)
    }

    pub fn unpublish(&self) -> Result<()> {
        let (volume_id, target_path) = (self.id.clone(), text(&self.target));
        self.agent.node_unpublish_volume(NodeUnpublishVolumeRequest { volume_id, target_path })?;
        Ok(())
    }

    pub fn unstage(&self) -> Result<()> {
        let (volume_id, staging_target_path) = (self.id.clone(), text(&self.staging));
        let request = NodeUnstageVolumeRequest { volume_id, staging_target_path };
        self.agent.node_unstage_volume(request).map(drop)
    }

    pub fn delete(&self) -> Result<()> {
        let request = DeleteVolumeRequest { volume_id: self.id.clone(), ..Default::default() };
        self.agent.delete_volume(request).map(drop)
    }

    pub fn expand(&self, bytes: i64) -> Result<i64> {
        let (volume_id, capacity_range) = (self.id.clone(), range(bytes));
        let request =
            ControllerExpandVolumeRequest { volume_id, capacity_range, ..Default::default() };
        Ok(self.agent.controller_expand_volume(request)?.capacity_bytes)
    }

    pub fn expand_on_node(&self) -> Result<i64> {
        let (volume_id, volume_path) = (self.id.clone(), text(&self.target));
        let request = NodeExpandVolumeRequest { volume_id, volume_path, ..Default::default() };
        Ok(self.agent.node_expand_volume(request)?.capacity_bytes)
    }

    pub fn modify(&self, changes: &str) -> Result<()> {
        let (volume_id, mutable_parameters) = (self.id.clone(), pairs(changes));
        let request =
            ControllerModifyVolumeRequest { volume_id, mutable_parameters, ..Default::default() };
        self.agent.controller_modify_volume(request).map(drop)
    }

    pub fn stats(&self) -> Result<NodeGetVolumeStatsResponse> {
        let (volume_id, volume_path) = (self.id.clone(), text(&self.target));
        let request = NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() };
        self.agent.node_get_volume_stats(request)
    }

    pub fn get(&self) -> Result<ControllerGetVolumeResponse> {
        self.agent.controller_get_volume(ControllerGetVolumeRequest { volume_id: self.id.clone() })
    }

    #[track_caller]
    pub fn start(&self) {
        self.stage().unwrap();
        self.publish().unwrap();
    }

    #[track_caller]
    pub fn stop(&self) {
        self.unpublish().unwrap();
        self.unstage().unwrap();
    }

    /// Starts a workload, and gives the checksum of what it wrote.
    #[track_caller]
    pub fn fill(&self) -> String {
        self.start();
        write_data(&self.data(), 1)
    }

    /// Starts a workload, checks that it finds its data, and stops it.
    #[track_caller]
    pub fn assert_holds(&self, expected: &str) {
        self.start();
        assert_eq!(checksum(&self.data()), expected);
        self.stop();
    }

    /// Takes the node's only volume down and away, and checks that nothing is left.
    #[track_caller]
    pub fn finish(&self) {
        self.stop();
        self.delete().unwrap();
        self.agent.node.assert_nothing_is_left(&self.id);
    }
}
