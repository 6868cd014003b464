//! Changing a volume group, and keeping the stored layout true while doing so.
//!
//! A marker file stands from before a command until the layout shows its effect. Whoever finds
//! the marker asks LVM before going on.

use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Lasting};
use holdfast_host::mapper::Mapping;
use holdfast_host::{BlockDevice, Lock, disk, lvm};
use holdfast_model::versioned;

use super::metadata::{GroupMetadata, Logical};
use super::placing::Placement;
use super::{disks, names, repair, report};
use crate::records::PoolLock;
use crate::{PoolError, Result, devices};

const LAYOUT_FILE: &str = "layout.json";
const MARKER_FILE: &str = "changing";
const MAX_LAYOUT_BYTES: u64 = 16 << 20;

/// Neither the host's LVM nor a boot activates it.
pub(super) const ON_DEMAND: [&str; 5] =
    ["--setactivationskip", "y", "--ignoreactivationskip", "--addtag", "holdfast"];

pub(super) fn read_stored(root: &Path) -> Result<Option<Vec<u8>>> {
    Ok(files::read(&root.join(LAYOUT_FILE), MAX_LAYOUT_BYTES)?)
}

/// `None` for one that is damaged, of another release or of an earlier boot.
pub(super) fn decode(bytes: &[u8]) -> Result<Option<GroupMetadata>> {
    let boot_id = holdfast_host::boot_id()?;
    Ok(versioned::decode(bytes).ok().filter(|metadata: &GroupMetadata| metadata.boot_id == boot_id))
}

pub(super) fn was_interrupted(root: &Path) -> Result<bool> {
    Ok(files::kind(&root.join(MARKER_FILE))?.is_some())
}

/// The sole right to run LVM on a group.
pub(super) struct Group {
    pub metadata: GroupMetadata,
    /// Where its records are mounted. `None` until they are.
    root: Option<PathBuf>,
    pub lock: Lock,
    /// The layout is from LVM, since the lock was taken.
    is_fresh: bool,
}

impl Group {
    pub fn without_records(metadata: GroupMetadata, lock: Lock) -> Self {
        Self { metadata, root: None, lock, is_fresh: true }
    }

    /// `known` says which group it is, if the stored layout cannot.
    pub fn hold(root: &Path, known: &GroupMetadata) -> Result<Self> {
        let lock = PoolLock::Space.acquire(root)?;
        let stored = read_stored(root)?.map(|bytes| decode(&bytes)).transpose()?.flatten();
        let is_doubtful = stored.is_none() || was_interrupted(root)?;
        let metadata = stored.unwrap_or_else(|| known.clone());
        let mut group = Self { metadata, root: Some(root.to_owned()), lock, is_fresh: false };
        if is_doubtful {
            group.refresh()?;
            group.resume_suspended()?;
        }
        Ok(group)
    }

    /// LVM suspends a device while it grows it, and may have been killed just then.
    pub fn resume_suspended(&self) -> Result<()> {
        for mapping in Mapping::select(|_| true)? {
            let parts = names::split_mapping(&mapping.name)
                .filter(|(group, _)| *group == self.metadata.name);
            let Some((_, name)) = parts else { continue };
            let name = name.trim_end_matches("_tdata").trim_end_matches("_tmeta");
            if names::is_ours(name) && mapping.is_suspended()? {
                self.reload(name)?;
            }
        }
        Ok(())
    }

    pub fn devices(&self) -> Result<Vec<BlockDevice>> {
        let mut present = Vec::new();
        for disk in &self.metadata.disks {
            if let Some(name) =
                disk.device.as_ref().filter(|_| disk.is_missing().is_ok_and(|missing| !missing))
            {
                present.push(disk::device(name)?);
            }
        }
        if present.is_empty() {
            Err(PoolError::NoSuchGroup(self.metadata.name.clone()))
        } else {
            Ok(present)
        }
    }

    /// Asks LVM, unless that has just been done.
    pub fn refresh(&mut self) -> Result<()> {
        if self.is_fresh {
            return Ok(());
        }
        let find = |devices: &[BlockDevice]| -> Result<Option<GroupMetadata>> {
            let survey = report::survey(devices, &self.lock)?;
            survey.refuse_if_foreign(&self.metadata.name)?;
            Ok(survey.groups.into_iter().find(|group| group.uuid == self.metadata.uuid))
        };
        let is_whole =
            |metadata: &GroupMetadata| metadata.disks.iter().all(|disk| disk.device.is_some());
        let at_home =
            self.devices().and_then(|devices| find(&devices)).ok().flatten().filter(is_whole);
        // A disk may have joined, or come back under another name.
        let found =
            at_home.map_or_else(|| find(&disks::labelled()?), |metadata| Ok(Some(metadata)))?;
        let Some(metadata) = found.filter(|metadata| metadata.name == self.metadata.name) else {
            // So that it offers no room, and its volumes show the fault.
            let mut gone = self.metadata.clone();
            gone.disks.iter_mut().for_each(|disk| disk.device = None);
            self.adopt(gone)?;
            return Err(PoolError::NoSuchGroup(self.metadata.name.clone()));
        };
        self.adopt(metadata)?;
        self.is_fresh = true;
        Ok(())
    }

    pub fn adopt(&mut self, metadata: GroupMetadata) -> Result<()> {
        self.metadata = metadata;
        let Some(root) = &self.root else { return Ok(()) };
        let path = root.join(LAYOUT_FILE);
        let bytes = versioned::encode(&self.metadata)
            .map_err(|error| PoolError::unreadable(error, &path))?;
        if read_stored(root)?.as_ref() != Some(&bytes) {
            files::replace(&path, &bytes, Lasting::Crash)?;
        }
        Ok(files::remove_file(&root.join(MARKER_FILE))?)
    }

    pub fn require_whole(&self) -> Result<()> {
        self.metadata
            .missing_disk()?
            .map_or(Ok(()), |disk| Err(PoolError::disk_missing(&self.metadata, disk)))
    }

    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.metadata.name)
    }

    /// Leaves the marker standing.
    fn begin_change(
        &mut self,
        command: &str,
        words: &[&str],
        devices: &[BlockDevice],
    ) -> Result<()> {
        self.require_whole()?;
        self.root.as_ref().map(|root| files::make_mark(&root.join(MARKER_FILE))).transpose()?;
        self.is_fresh = false;
        let changed = lvm::run(command, words, devices, &self.lock);
        if changed.is_err() {
            self.resume_suspended()?;
        }
        Ok(changed.map(drop)?)
    }

    /// Runs a command that changes the group, and then learns what it did, also if it failed.
    pub fn change(&mut self, command: &str, words: &[&str]) -> Result<()> {
        let changed = self.begin_change(command, words, &self.devices()?);
        changed.and(self.refresh())
    }

    pub fn add_disks(&mut self, new: &[BlockDevice]) -> Result<()> {
        let paths: Vec<_> =
            new.iter().map(|disk| disk.path().to_string_lossy().into_owned()).collect();
        let name = self.metadata.name.clone();
        let words: Vec<_> = [&name].into_iter().chain(&paths).map(String::as_str).collect();
        let changed = self.begin_change("vgextend", &words, &[&self.devices()?, new].concat());
        changed.and(self.refresh())
    }

    /// Runs `lvcreate` or `lvextend` with these words, and then those that say where.
    pub fn place(&mut self, command: &str, words: &[&str], placement: &Placement) -> Result<()> {
        let stripes = placement.stripes.to_string();
        let disks = placement
            .disks
            .iter()
            .filter_map(|index| self.metadata.disks.get(*index)?.device.as_ref());
        let paths: Vec<_> = disks.map(|name| format!("/dev/{name}")).collect();
        let place = ["--stripes", &stripes].into_iter().chain(paths.iter().map(String::as_str));
        let words: Vec<_> = words.iter().copied().chain(place).collect();
        let placed = self.begin_change(command, &words, &self.devices()?);
        // A report costs as much as the command, so a plain new volume is reckoned in without one.
        if placed.is_err() || command != "lvcreate" { placed.and(self.refresh()) } else { placed }
    }

    /// Makes a thick logical volume, active and with whatever its extents held.
    pub fn create(
        &mut self,
        name: &str,
        placement: &Placement,
        stripe_bytes: Option<u64>,
    ) -> Result<()> {
        let (group, extents) = (self.metadata.name.clone(), placement.extents.to_string());
        let stripe_size = stripe_bytes
            .filter(|_| placement.stripes > 1)
            .map(|bytes| format!("--stripesize={bytes}b"));
        let mut words = vec![
            group.as_str(),
            "--name",
            name,
            "--extents",
            &extents,
            "--zero=n",
            "--wipesignatures=n",
        ];
        words.extend(ON_DEMAND.into_iter().chain(stripe_size.as_deref()));
        self.place("lvcreate", &words, placement)?;
        if placement.disks.len() != placement.stripes as usize {
            return self.refresh();
        }
        let (mut metadata, share) = (
            self.metadata.clone(),
            placement.extents.checked_div(placement.stripes.into()).unwrap_or(0),
        );
        for (_, disk) in metadata
            .disks
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| placement.disks.contains(index))
        {
            disk.free_extents = disk.free_extents.saturating_sub(share);
        }
        let Placement { disks, extents, .. } = placement.clone();
        metadata.volumes.insert(
            name.to_owned(),
            Logical {
                size_bytes: metadata.bytes(extents),
                is_thin: false,
                has_origin: false,
                disks,
            },
        );
        self.adopt(metadata)
    }

    pub fn create_thin(&mut self, name: &str, size_bytes: u64) -> Result<()> {
        let (pool, size) = (self.path_of(names::THIN_POOL), format!("{size_bytes}b"));
        let words = [
            &["--type", "thin", "--thinpool", &pool, "--name", name, "--virtualsize", &size],
            &ON_DEMAND[..],
        ]
        .concat();
        if let Err(error) = self.begin_change("lvcreate", &words, &self.devices()?) {
            return self.refresh().and(Err(error));
        }
        let mut metadata = self.metadata.clone();
        let disks = metadata
            .volumes
            .get(names::THIN_POOL)
            .map(|pool| pool.disks.clone())
            .unwrap_or_default();
        metadata.volumes.insert(
            name.to_owned(),
            Logical { size_bytes, is_thin: true, has_origin: false, disks },
        );
        self.adopt(metadata)
    }

    /// It must not be in use.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.deactivate(name)?;
        self.change("lvremove", &["--force", &self.path_of(name)])
    }

    pub fn mapping(&self, name: &str) -> Result<Option<Mapping>> {
        Ok(Mapping::named(&names::mapping(&self.metadata.name, name))?)
    }

    pub fn deactivate(&self, name: &str) -> Result<()> {
        self.mapping(name)?.as_ref().map_or(Ok(()), devices::remove_mapping)
    }

    fn switch(&self, how: &str, name: &str) -> Result<()> {
        let words = [how, "--ignoreactivationskip", &self.path_of(name)];
        Ok(lvm::run("lvchange", &words, &self.devices()?, &self.lock).map(drop)?)
    }

    /// Gives an active volume's device the size that the volume has.
    pub fn reload(&self, name: &str) -> Result<()> {
        self.switch("--refresh", name)
    }

    pub fn activate(&mut self, name: &str) -> Result<BlockDevice> {
        let mut device = self.mapping(name)?.map(|mapping| mapping.device()).transpose()?.flatten();
        // One without a size is what is left of an activation that was killed.
        if device.as_ref().map(BlockDevice::size).transpose()?.is_none_or(|size| size == 0) {
            self.deactivate(name)?;
            if name == names::THIN_POOL
                || self.metadata.volumes.get(name).is_some_and(|volume| volume.is_thin)
            {
                repair::clear_interrupted_activation(self)?;
            }
            if let Err(error) = self.switch("--activate=y", name) {
                // So that the next call can say what is missing.
                return self.refresh().and(Err(error));
            }
            device = self.mapping(name)?.map(|mapping| mapping.device()).transpose()?.flatten();
        }
        device
            .ok_or_else(|| PoolError::BadReport(format!("{name} was activated, and has no device")))
    }
}
