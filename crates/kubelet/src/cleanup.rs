//! This module tears an orphan down in kubelet's order: first kubelet's own bind mounts, then the
//! driver's mounts, and then the directories.

use std::path::{Path, PathBuf};

use holdfast_host::files::{self, Kind};
use holdfast_host::loop_device::LoopDevice;
use holdfast_host::mount::{self, Unmounted};
use holdfast_host::mount_table::MountTable;
use tokio::task::spawn_blocking;

use crate::directories::{Publish, StageKey};
use crate::drivers;
use crate::error::{Error, Result};
use crate::namespaces::host_table;
use crate::orphans::Orphan;
use crate::record::KubeletRecord;

/// Unmounts the orphan and removes its directories. `keep_records` leaves those for kubelet.
pub async fn clean_up(root: &Path, orphan: &Orphan, keep_records: bool) -> Result<()> {
    let driver = match orphan.volume.driver.as_ref().zip(orphan.volume.handle.as_ref()) {
        Some((name, handle)) => {
            let driver = drivers::registered(root).await.remove(name);
            Some((driver.ok_or_else(|| Error::NoDriver(name.clone()))?, handle))
        }
        None => None,
    };
    for publish in &orphan.publishes {
        orphan.records().try_for_each(require_unchanged)?;
        let (root, own) = (root.to_owned(), publish.clone());
        let stage = orphan.volume.stage.as_ref().map(|stage| stage.target.clone());
        spawn_blocking(move || {
            require_no_stray_files(&own).and_then(|()| remove_binds(&root, &own, stage))
        })
        .await??;
        if let Some((driver, handle)) = &driver {
            driver.unpublish(handle, &publish.target).await?;
        }
    }
    if let (Some(stage), Some((driver, handle))) = (&orphan.stage, &driver)
        && !matches!(stage.key, StageKey::Block { is_staged: false, .. })
    {
        require_unmounted(orphan.publishes.iter().map(|publish| &publish.target))?;
        require_unchanged(&stage.record)?;
        driver.unstage(handle, &stage.target).await?;
    }
    let orphan = orphan.clone();
    spawn_blocking(move || {
        require_unmounted(&orphan.mount_points())?;
        if keep_records { Ok(()) } else { remove_leftovers(&orphan) }
    })
    .await?
}

/// Fails if an unmounted target holds files, because many drivers remove a target recursively.
fn require_no_stray_files(Publish { target, record, .. }: &Publish) -> Result<()> {
    let is_unmounted = record.is_some() && require_unmounted([target]).is_ok();
    if is_unmounted && files::list(target)?.is_some_and(|names| !names.is_empty()) {
        return Err(Error::NotEmpty(target.clone()));
    }
    Ok(())
}

fn remove_binds(root: &Path, publish: &Publish, stage: Option<PathBuf>) -> Result<()> {
    let table = MountTable::read()?;
    let device_at = |path: &Path| table.layers(path).first().map(|mount| mount.device);
    let target = device_at(&publish.target).or_else(|| device_at(&stage?));
    for bind in &publish.binds {
        if publish.record.is_none() {
            // The backing path is spelt as in kubelet's namespace, so only its suffix is compared.
            // That suffix holds the Pod's UID.
            let suffix = bind.strip_prefix(root).unwrap_or(bind);
            for device in LoopDevice::all()? {
                if device.backing_path()?.is_some_and(|path| path.ends_with(suffix)) {
                    device.release()?;
                }
            }
        }
        for layer in table.layers(bind).iter().rev() {
            // A subPath's directory has only the volume's name, so the device must match too.
            let is_foreign = publish.record.is_some() && Some(layer.device) != target;
            if is_foreign || mount::unmount(bind)? == Unmounted::Busy {
                return Err(Error::StillMounted(bind.clone()));
            }
        }
    }
    Ok(())
}

/// Fails if anything is mounted at or under the paths, here or on the host. Removing a mount point
/// would detach what another namespace has mounted on it.
fn require_unmounted<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let tables = [MountTable::read()?, host_table()?];
    let is_mounted = |path: &&PathBuf| {
        tables.iter().flat_map(MountTable::iter).any(|mount| mount.path.starts_with(path))
    };
    paths.into_iter().find(is_mounted).map_or(Ok(()), |path| Err(Error::StillMounted(path.clone())))
}

fn require_unchanged(record: &KubeletRecord) -> Result<()> {
    match files::modified(&record.path)? {
        Some(now) if Some(now) != record.written => Err(Error::Rewritten(record.path.clone())),
        _ => Ok(()),
    }
}

fn remove_leftovers(orphan: &Orphan) -> Result<()> {
    orphan.records().try_for_each(require_unchanged)?;
    let of_publishes = orphan.publishes.iter().flat_map(|publish| &publish.leftovers);
    for path in of_publishes.chain(orphan.stage.iter().flat_map(|stage| &stage.leftovers)) {
        let record = orphan.records().find(|record| record.path == *path);
        record.map(require_unchanged).transpose()?;
        match files::kind(path)? {
            None => {}
            Some(Kind::Directory) if files::remove_empty_directory(path)? => {}
            Some(Kind::EmptyFile | Kind::Symlink) => files::remove_file(path)?,
            Some(Kind::File | Kind::Other) if record.is_some() => files::remove_file(path)?,
            Some(_) => return Err(Error::NotEmpty(path.clone())),
        }
    }
    Ok(())
}
