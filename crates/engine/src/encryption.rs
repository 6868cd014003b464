//! This module writes the LUKS header of an encrypted volume, unlocks the volume, and changes its
//! passphrase. Everything else sees either the stored bytes or the unlocked device.

use holdfast_host::luks::{self, Header};
use holdfast_host::{BlockDevice, HostError};
use holdfast_model::{Access, Passphrase, Passphrases, Provisioning, VolumeId};
use holdfast_pools::devices;

use crate::stack::Stack;
use crate::store::{MountState, Volume};
use crate::{Engine, Error, Result};

/// Both filesystems have blocks of this size, and each sector costs one call of the cipher.
const FILESYSTEM_SECTOR_BYTES: u32 = 4096;

/// Fails if this node cannot open encrypted volumes.
pub fn check_encryption() -> Result<()> {
    luks::check().map_err(|cause| Error::CannotEncrypt(cause.without_remedy()))
}

impl Engine {
    /// Makes the current passphrase open the volume, and the previous one no longer. A blank volume
    /// is formatted. The volume may be in use.
    pub fn set_passphrase(&self, id: VolumeId, passphrases: &Passphrases) -> Result<()> {
        let mut volume = self.lock_to_change(id)?;
        if !volume.is_encrypted() {
            return Err(Error::NotEncrypted);
        }
        volume.passphrases = Some(passphrases.clone());
        volume.require_passphrase()?;
        if volume.record.is_blank() {
            return volume.initialize_if_blank();
        }
        volume.reconcile_growth()?;
        let was_active = volume.locked.stack()?.is_some();
        let outcome = volume.open_stack().and_then(|stack| {
            if stack.base.is_read_only()? {
                return Err(Error::DeviceReadOnly);
            }
            volume.check_passphrase(&stack)
        });
        if was_active {
            outcome
        } else {
            outcome.and(volume.locked.release(Some(volume.record.access)))
        }
    }
}

impl Volume {
    pub fn is_encrypted(&self) -> bool {
        self.record.parameters.is_encrypted()
    }

    /// Returns the passphrases, having checked all else that unlocking needs. It changes nothing.
    pub fn require_passphrase(&self) -> Result<&Passphrases> {
        check_encryption()?;
        // The fence of a raw volume is a flag on the device that was the top one at the time.
        if self.locked.stack()?.is_some() && MountState::read(&self.locked)?.is_fenced {
            return Err(Error::Busy);
        }
        self.passphrases.as_ref().ok_or(Error::NoPassphrase)
    }

    fn header<'a>(&'a self, stack: &'a Stack) -> Header<'a> {
        Header { device: &stack.base, lock: &self.locked.lock }
    }

    /// Gives the volume a new key, and returns the unlocked device. The caller has made sure that
    /// the volume is blank.
    pub fn write_header(&self) -> Result<BlockDevice> {
        let stack = self.open_stack()?;
        let sector_bytes = match self.record.access {
            Access::Block => stack.base.sector_bytes()?,
            Access::Filesystem(_) => FILESYSTEM_SECTOR_BYTES,
        };
        let passphrase = &self.require_passphrase()?.current;
        self.header(&stack).format(passphrase, sector_bytes)?;
        if !self.open_mapping(&stack, passphrase)? {
            return Err(Error::WrongPassphrase);
        }
        Ok(self.unlocked_stack()?.top)
    }

    /// Returns the stack with its mapping open and tuned, if the volume is encrypted.
    pub fn unlock(&self, stack: Stack) -> Result<Stack> {
        if !self.is_encrypted() || stack.is_unlocked() {
            return Ok(stack);
        }
        self.with_a_passphrase(&stack, |passphrase| self.open_mapping(&stack, passphrase))?;
        let stack = self.unlocked_stack()?;
        self.tune(&stack, self.record.intended_parameters()).map(|()| stack)
    }

    /// Returns `false` if the passphrase is wrong.
    fn open_mapping(&self, stack: &Stack, passphrase: &Passphrase) -> Result<bool> {
        let name = devices::crypt_name(self.id());
        let is_thin = self.record.parameters.provisioning() == Provisioning::Thin;
        self.explain(stack, self.header(stack).open(passphrase, &name, is_thin))
    }

    fn unlocked_stack(&self) -> Result<Stack> {
        self.locked.stack()?.filter(Stack::is_unlocked).ok_or(Error::Busy)
    }

    /// Does the same to the header as [`Self::unlock`], and fails as it would, but opens nothing.
    pub fn check_passphrase(&self, stack: &Stack) -> Result<()> {
        self.with_a_passphrase(stack, |passphrase| {
            self.explain(stack, self.header(stack).accepts(passphrase))
        })
    }

    /// Finishes any change of the passphrase, and then tries each one until `attempt` accepts it. In
    /// a read-only pool the change must wait, so the previous one may still be the right one.
    fn with_a_passphrase(
        &self,
        stack: &Stack,
        attempt: impl Fn(&Passphrase) -> Result<bool>,
    ) -> Result<()> {
        let passphrases = self.require_passphrase()?;
        self.retire_previous_passphrase(stack, passphrases)?;
        for passphrase in [&passphrases.current].into_iter().chain(passphrases.previous()) {
            if attempt(passphrase)? {
                return Ok(());
            }
        }
        Err(Error::WrongPassphrase)
    }

    /// The previous passphrase loses its key slot only after the current one has been seen to work.
    /// A crash therefore leaves at least one, and a retry goes on from any point.
    fn retire_previous_passphrase(&self, stack: &Stack, passphrases: &Passphrases) -> Result<()> {
        let (current, header) = (&passphrases.current, self.header(stack));
        let Some(previous) = passphrases.previous() else { return Ok(()) };
        if self.is_rescue(&stack.base)? {
            return Ok(());
        }
        let accepts_current = || self.explain(stack, header.accepts(current));
        if !(accepts_current()? || (header.add(previous, current)? && accepts_current()?)) {
            return Err(Error::WrongPassphrase);
        }
        self.pool().finish_writing(self.id())?;
        while header.remove(previous)? {
            tracing::info!(volume = %self.id(), "its previous passphrase no longer opens it");
        }
        self.pool().finish_writing(self.id())?;
        Ok(())
    }

    /// Names a damaged header as the cause of a failure, if it is.
    fn explain<T>(&self, stack: &Stack, outcome: holdfast_host::Result<T>) -> Result<T> {
        match outcome {
            Err(HostError::ProgramFailed { .. }) if !self.header(stack).is_readable()? => {
                Err(Error::HeaderMissing)
            }
            outcome => Ok(outcome?),
        }
    }
}
