//! This module finds a pool's volume group or builds it from disks, and mounts its records.

use std::path::{Path, PathBuf};

use holdfast_host::disk::{self, Disk};
use holdfast_host::files::{self, Persistence};
use holdfast_host::filesystem::{self, Target};
use holdfast_host::mount::{self, DetachedMount, Unmounted};
use holdfast_host::mount_table::MountTable;
use holdfast_host::{BlockDevice, Lock, lvm, mapper};
use holdfast_model::Filesystem;
use holdfast_model::versioned::Versioned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::group::{self, Group};
use super::metadata::GroupMetadata;
use super::names::{self, NEW_RECORDS, RECORDS, THIN_POOL};
use super::plan::{self, Verdict};
use super::report::{self, Scan};
use super::{PENDING_DIRECTORY, disks, placement, thin_device};
use crate::records::{PoolLock, RECORDS_DIRECTORY};
use crate::sickness::{self, WRITE_MAX_AGE};
use crate::{Objection, PoolError, PoolSpec, Result, Sickness, documents, identity, spare};

const RECORDS_BYTES: u64 = 256 << 20;
/// LVM's default of 1 MiB is full at about a thousand volumes.
const METADATA_SIZE: &str = "16m";

/// The node keeps this file about a group in its state directory.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct GroupHistory {
    /// These are LVM's UUIDs of the groups that have served as the pool here.
    groups: Vec<String>,
    /// These labels were about to be written to blank disks.
    taking: Vec<String>,
}

impl Versioned for GroupHistory {}

const HISTORY_FILE: &str = "group.json";

/// Returns the names of the groups that have served as pools on this node.
pub(crate) fn remembered_groups(groups_directory: &Path) -> Result<Vec<String>> {
    let mut names = files::list(groups_directory)?.unwrap_or_default();
    names.retain(|name| {
        let file = groups_directory.join(name).join(HISTORY_FILE);
        files::kind(&file).is_ok_and(|kind| kind.is_some())
    });
    Ok(names)
}

/// Returns whether the group that the node remembers by this name is present and has volumes.
pub(crate) fn has_volumes(name: &str, groups_directory: &Path) -> Result<bool> {
    let history: Option<GroupHistory> =
        documents::read(&groups_directory.join(name).join(HISTORY_FILE))?;
    let (known, lock) =
        (history.unwrap_or_default().groups, PoolLock::SetUp.acquire(groups_directory)?);
    let groups = report::scan(&disks::labelled()?, &lock)?.groups;
    // A group that was renamed is remembered under its new name once it is configured so.
    let mut own = groups.iter().filter(|group| group.name == name && known.contains(&group.uuid));
    Ok(own.any(|group| group.volumes.keys().any(|name| names::id_of(name).is_some())))
}

pub(crate) fn forget_group(name: &str, groups_directory: &Path) -> Result<()> {
    Ok(files::remove_file(&groups_directory.join(name).join(HISTORY_FILE))?)
}

/// An assembly ties one pool's group to its place in the node's state directory.
pub(crate) struct Assembly<'a> {
    pub spec: &'a PoolSpec,
    pub all_specs: &'a [PoolSpec],
    pub group: &'a str,
    pub groups_directory: &'a Path,
}

impl Assembly<'_> {
    /// Returns the directory on which the records are mounted.
    pub fn root(&self) -> PathBuf {
        self.groups_directory.join(self.group).join("records")
    }

    fn beside(&self, file: &str) -> PathBuf {
        self.root().with_file_name(file)
    }

    /// Returns the pool's UUID and metadata, if it has been assembled in this mount namespace.
    pub(super) fn current(&self) -> Result<Option<(Uuid, GroupMetadata)>> {
        let Some(uuid) = identity::read(&self.root())? else { return Ok(None) };
        let metadata =
            group::read_stored(&self.root())?.map(|bytes| group::decode(&bytes)).transpose()?;
        Ok(metadata.flatten().map(|metadata| (uuid, metadata)))
    }

    /// Returns the stored error of the last attempt. Finding it out again would mean running LVM.
    pub fn last_failure(&self) -> PoolError {
        match files::read(&self.beside("failure"), 16 << 10) {
            Ok(Some(why)) => PoolError::NotAssembled(String::from_utf8_lossy(&why).into_owned()),
            Ok(None) => PoolError::NotMade,
            Err(error) => error.into(),
        }
    }

    pub fn run_if_needed(&self, may_write: bool) -> Result<()> {
        sickness::require_reads(&self.root())?;
        let is_assembled = self.current().is_ok_and(|current| current.is_some());
        if is_assembled { Ok(()) } else { self.run(may_write) }
    }

    /// Scans the disks again. With `may_write`, it also creates the pool and adds new disks.
    pub fn run(&self, may_write: bool) -> Result<()> {
        self.refuse_if_stalled()?;
        files::make_durable_directory(&self.root())?;
        let lock = PoolLock::SetUp.acquire(self.groups_directory)?;
        let outcome = self.assemble(&lock, may_write);
        let failure = self.beside("failure");
        match &outcome {
            Ok(()) => files::remove_file(&failure)?,
            Err(error) => {
                files::replace(&failure, error.to_string().as_bytes(), Persistence::Crash)?
            }
        }
        // A long check of this group's thin pool must not hold up the other groups.
        drop(lock);
        if let Err(error) = outcome.as_ref().map_or(Ok(()), |()| self.activate_thin_pool()) {
            tracing::error!(pool = self.spec.name, %error, "the thin pool cannot be activated");
        }
        outcome
    }

    /// Fails if the pool is frozen or hung. LVM would hang too, with the lock that all groups need.
    fn refuse_if_stalled(&self) -> Result<()> {
        if let Some(sickness) =
            Sickness::by_check(&self.root(), WRITE_MAX_AGE).filter(Sickness::blocks_writes)
        {
            return Err(sickness.into());
        }
        let known = self.current().ok().flatten();
        known.map_or(Ok(()), |(_, metadata)| {
            disks::require_responsive(&metadata, holdfast_host::stall::Check::is_hung)
        })
    }

    /// Activates the thin pool, since only the kernel knows how full it is. Thick volumes do not
    /// need it.
    fn activate_thin_pool(&self) -> Result<()> {
        if let Some((_, metadata)) = self.current()?
            && metadata.volumes.contains_key(THIN_POOL)
            && thin_device::usage(&metadata)?.is_none()
        {
            mapper::load("thin-pool")?;
            Group::acquire(&self.root(), &metadata)?.activate(THIN_POOL)?;
        }
        Ok(())
    }

    fn assemble(&self, lock: &Lock, may_write: bool) -> Result<()> {
        self.unmount_if_failed()?;
        let known = match self.current()? {
            Some((_, metadata)) => metadata,
            None => {
                mapper::load("striped")?;
                let found = self.find_or_build(lock, may_write)?;
                self.mount_records(found, may_write)?
            }
        };
        let mut group = Group::acquire(&self.root(), &known)?;
        group.refresh()?;
        group.resume_suspended()?;
        if may_write && group.metadata.has_unfinished_thin_pool {
            group.remove(THIN_POOL)?;
        }
        // Examining disks takes long, and a thin pool may need extending meanwhile.
        let Group { metadata, lock: group_lock, .. } = group;
        drop(group_lock);
        if may_write && metadata.missing_disk()?.is_none() {
            let new = self.label_new_disks(std::slice::from_ref(&metadata), lock)?;
            if !new.is_empty() {
                Group::acquire(&self.root(), &metadata)?.add_disks(&new)?;
                tracing::info!(pool = self.spec.name, disks = new.len(), "disks have joined");
            }
        }
        let mut history = self.load_history()?;
        if !history.groups.contains(&metadata.uuid) {
            history.groups.push(metadata.uuid);
        }
        self.store_history(&history)
    }

    fn load_history(&self) -> Result<GroupHistory> {
        Ok(documents::read(&self.beside(HISTORY_FILE))?.unwrap_or_default())
    }

    fn store_history(&self, history: &GroupHistory) -> Result<()> {
        let path = self.beside(HISTORY_FILE);
        if self.load_history()? == *history { Ok(()) } else { documents::write(&path, history) }
    }

    fn find(&self, lock: &Lock) -> Result<Option<GroupMetadata>> {
        let scan = report::scan(&disks::labelled()?, lock)?;
        scan.refuse_if_foreign(self.group)?;
        let mut groups = scan.groups;
        groups.retain(|group| group.name == self.group);
        if groups.len() > 1 {
            let uuids = groups.iter().map(|group| group.uuid.clone()).collect();
            let twice = PoolError::TwoGroups { name: self.group.to_owned(), uuids };
            let used = self.load_history()?.groups;
            groups.retain(|group| used.contains(&group.uuid));
            if groups.len() != 1 {
                return Err(twice);
            }
            tracing::error!(pool = self.spec.name, error = %twice, "only the group that was in use is used");
        }
        Ok(groups.pop())
    }

    fn find_or_build(&self, lock: &Lock, may_write: bool) -> Result<GroupMetadata> {
        let missing = || PoolError::NoSuchGroup(self.group.to_owned());
        if let Some(found) = self.find(lock)? {
            return Ok(found);
        }
        // The group may be on a disk that cannot be read just now.
        let is_doubtful = |(_, verdict): &(Disk, Verdict)| {
            matches!(verdict, Verdict::PassOver(Objection::Unreadable(_)))
        };
        let may_build = may_write && !plan::evaluate(self.all_specs, &[])?.iter().any(is_doubtful);
        let new = if may_build { self.label_new_disks(&[], lock)? } else { Vec::new() };
        if new.is_empty() {
            return Err(missing());
        }
        let paths = lvm::paths_of(&new);
        let args: Vec<_> =
            [self.group].into_iter().chain(paths.iter().map(String::as_str)).collect();
        lvm::run("vgcreate", &args, &new, lock)?;
        tracing::info!(pool = self.spec.name, disks = paths.join(" "), "built a volume group");
        self.find(lock)?.ok_or_else(missing)
    }

    /// Returns the disks that are now labelled for this pool, by this attempt or an interrupted
    /// one.
    fn label_new_disks(&self, groups: &[GroupMetadata], lock: &Lock) -> Result<Vec<BlockDevice>> {
        if self.spec.location.selector().is_none() {
            return Ok(Vec::new());
        }
        let mut history = self.load_history()?;
        let mut labelled = Vec::new();
        if !history.taking.is_empty() {
            let Scan { mut unused, .. } = report::scan(&disks::labelled()?, lock)?;
            unused.retain(|disk| history.taking.contains(&disk.uuid));
            history.taking = unused.iter().map(|disk| disk.uuid.clone()).collect();
            self.store_history(&history)?;
            for name in unused.iter().filter_map(|disk| disk.device.as_deref()) {
                labelled.push(disk::device(name)?);
            }
        }
        let ours = Verdict::Take(self.spec.name.clone());
        for (Disk { name, .. }, _) in
            plan::evaluate(self.all_specs, groups)?.iter().filter(|(_, verdict)| *verdict == ours)
        {
            let (device, label) = (disk::device(name)?, new_label());
            history.taking.push(label.clone());
            self.store_history(&history)?;
            let path = format!("/dev/{name}");
            // Without --yes or --force, LVM too refuses a disk that is in use or has a signature.
            let args =
                ["--uuid", &label, "--norestorefile", "--metadatasize", METADATA_SIZE, &path];
            match lvm::run("pvcreate", &args, std::slice::from_ref(&device), lock) {
                Ok(_) => labelled.push(device),
                Err(error) => {
                    tracing::warn!(pool = self.spec.name, disk = name, %error, "a disk was not taken")
                }
            }
        }
        Ok(labelled)
    }

    /// Unmounts the records if their disk has failed, since the mount stays useless when it is
    /// back.
    fn unmount_if_failed(&self) -> Result<()> {
        let (table, root) =
            (MountTable::read()?, files::canonical(&self.root())?.unwrap_or_default());
        let has_failed = |mount: &holdfast_host::mount_table::Mount| {
            mount.filesystem_has_stopped()
                || self.current().is_err_and(|error| matches!(error, PoolError::Host(_)))
        };
        if table.layers(&root).pop().is_some_and(has_failed)
            && mount::unmount(&root)? == Unmounted::Yes
        {
            crate::devices::remove_named_mapping(&names::mapping(self.group, RECORDS))?;
        }
        Ok(())
    }

    fn mount_records(&self, metadata: GroupMetadata, may_write: bool) -> Result<GroupMetadata> {
        let (root, lock) = (self.root(), PoolLock::Space.acquire(self.groups_directory)?);
        let mut group = Group::without_records(metadata, lock);
        let is_records = |name: &String| [RECORDS, NEW_RECORDS].contains(&name.as_str());
        let is_unused = group.metadata.volumes.keys().all(is_records);
        let may_begin = || match (is_unused, may_write) {
            (false, _) => Err(PoolError::RecordsLost(self.group.to_owned())),
            (true, false) => Err(PoolError::NotMade),
            (true, true) => Ok(()),
        };
        if !group.metadata.volumes.contains_key(RECORDS) {
            may_begin()?;
            self.make_records(&mut group)?;
        }
        group.metadata.require_disks_of(RECORDS)?;
        let device = group.activate(RECORDS)?;
        let number = Some(device.number.raw());
        if files::filesystem_of(&root)? != number {
            let mount =
                |device: &BlockDevice| DetachedMount::of_device(device, Filesystem::Ext4, &[]);
            // A mapping from before a disk went and came back leads nowhere.
            let mounted = mount(&device).or_else(|_| -> Result<_> {
                group.deactivate(RECORDS)?;
                Ok(mount(&group.activate(RECORDS)?)?)
            });
            mounted?.attach(&root)?;
        }
        if identity::read(&root)?.is_none() {
            may_begin()?;
            identity::create(&root, &[RECORDS_DIRECTORY, PENDING_DIRECTORY])?;
        }
        spare::keep(&root);
        let metadata = group.metadata.clone();
        let mut held = Group::acquire(&root, &metadata)?;
        // The cached metadata may name the disks as another machine did.
        if held.metadata != metadata {
            held.metadata = metadata;
            held.refresh()?;
        }
        Ok(held.metadata)
    }

    fn make_records(&self, group: &mut Group) -> Result<()> {
        if group.metadata.volumes.contains_key(NEW_RECORDS) {
            group.remove(NEW_RECORDS)?;
        }
        let extents = group.metadata.extents(RECORDS_BYTES);
        let placement = placement::exactly(&group.metadata.free_extents(), extents, 1)
            .ok_or_else(|| PoolError::NoRoomForRecords(self.group.to_owned()))?;
        group.create(NEW_RECORDS, &placement, None)?;
        let target = Target {
            path: group.activate(NEW_RECORDS)?.path(),
            unwritten: filesystem::Unwritten::Anything,
        };
        filesystem::make(Filesystem::Ext4, &target, None, &group.lock)?;
        files::sync(&target.path)?;
        group.deactivate(NEW_RECORDS)?;
        group.change("lvrename", &[self.group, NEW_RECORDS, RECORDS])
    }
}

/// Returns a random UUID in LVM's format.
fn new_label() -> String {
    let mut label = Uuid::new_v4().simple().to_string();
    [26, 22, 18, 14, 10, 6].into_iter().for_each(|at| label.insert(at, '-'));
    label
}

/// Returns which disks each pool would take now.
pub(crate) fn plan(specs: &[PoolSpec], groups_directory: &Path) -> Result<Vec<(Disk, Verdict)>> {
    files::make_directory(groups_directory)?;
    let lock = PoolLock::SetUp.acquire(groups_directory)?;
    plan::evaluate(specs, &report::scan(&disks::labelled()?, &lock)?.groups)
}

#[cfg(test)]
mod tests {
    use holdfast_model::versioned;

    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let sample = include_bytes!("../../golden/format-1/group.json");
        let history: GroupHistory = versioned::decode(sample).unwrap();
        assert_eq!((history.groups.len(), history.taking.len()), (1, 1));
        assert_eq!(versioned::encode(&history).unwrap(), sample);
    }
}
