//! Who owns a volume and whether that owner is lost, as its PV and the Nodes tell.

pub(crate) mod debts;
mod ledger;
pub(crate) mod liveness;
pub(crate) mod tenure;

pub(crate) use ledger::{VolumeLedger, can_be_replaced};
