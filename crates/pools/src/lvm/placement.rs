//! This module chooses the disks for a volume. Each function takes the free extents of every disk.

use std::cmp::Reverse;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// These are indices into the group's disks.
    pub disks: Vec<usize>,
    pub stripes: u32,
    /// This is the total, rounded up so that each stripe has the same number.
    pub extents: u64,
}

impl Placement {
    /// Returns LVM's option for this stripe size, which only a striped volume takes.
    pub fn stripe_size_option(&self, stripe_bytes: Option<u64>) -> Option<String> {
        stripe_bytes.filter(|_| self.stripes > 1).map(|bytes| format!("--stripesize={bytes}b"))
    }
}

fn most_free_first(free: &[u64]) -> Vec<(usize, u64)> {
    let mut disks: Vec<_> = free.iter().copied().enumerate().collect();
    disks.sort_by_key(|(_, free)| Reverse(*free));
    disks
}

/// Places a volume with exactly this many stripes. A linear volume may span several disks.
pub(crate) fn exactly(free: &[u64], extents: u64, stripes: u32) -> Option<Placement> {
    let extents = extents.checked_next_multiple_of(stripes.into())?;
    if extents > largest(free, stripes) {
        return None;
    }
    let (mut disks, mut missing) = (Vec::new(), extents);
    for (disk, free) in most_free_first(free) {
        let has_enough = if stripes == 1 { missing == 0 } else { disks.len() == stripes as usize };
        if has_enough {
            break;
        }
        disks.push(disk);
        missing = missing.saturating_sub(free);
    }
    Some(Placement { disks, stripes, extents })
}

/// Stripes a volume over as many disks as can take their share, without exceeding `max_extents`.
pub(crate) fn widest(free: &[u64], extents: u64, max_extents: u64) -> Option<Placement> {
    // LVM allows 128 stripes, and each needs at least one extent.
    let max_stripes = u32::try_from((free.len() as u64).min(extents).min(128)).ok()?;
    let mut all = (1..=max_stripes).rev().filter_map(|stripes| exactly(free, extents, stripes));
    all.find(|placement| placement.extents <= max_extents)
}

/// Returns the extents of the largest volume that has this many stripes.
pub(crate) fn largest(free: &[u64], stripes: u32) -> u64 {
    if stripes <= 1 {
        return free.iter().copied().fold(0, u64::saturating_add);
    }
    let narrowest = most_free_first(free)
        .get((stripes as usize).saturating_sub(1))
        .map_or(0, |(_, free)| *free);
    narrowest.saturating_mul(stripes.into())
}

/// Returns the total extents of all volumes with this many stripes that fit together. No disk holds
/// more than one stripe of each.
pub(crate) fn usable(free: &[u64], stripes: u32) -> u64 {
    let disks = most_free_first(free);
    let without_largest = |count: u32| {
        let rest =
            disks.iter().skip(count as usize).map(|(_, free)| *free).fold(0, u64::saturating_add);
        rest.checked_div(stripes.saturating_sub(count).into()).unwrap_or(0)
    };
    (0..stripes).map(without_largest).min().unwrap_or(0).saturating_mul(stripes.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_volume_is_as_wide_as_room_and_its_limit_allow() {
        let layout = |free: &[u64], extents, max| {
            widest(free, extents, max).map(|at| (at.stripes, at.extents, at.disks))
        };
        assert_eq!(layout(&[9, 9, 9], 10, 99), Some((3, 12, vec![0, 1, 2])));
        assert_eq!(layout(&[9, 9, 9], 10, 10), Some((2, 10, vec![0, 1])));
        assert_eq!(layout(&[1, 9, 9], 10, 99), Some((2, 10, vec![1, 2])));
        assert_eq!(layout(&[1, 2, 9], 10, 99), Some((1, 10, vec![2, 1])));
        assert_eq!(layout(&[1, 2, 6], 10, 99), None);
        assert_eq!(
            (largest(&[4, 4, 4], 2), usable(&[4, 4, 4], 2), usable(&[1, 2, 9], 2)),
            (8, 12, 6)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_largest_volume_on_offer_fits_and_no_larger_one_does(
            free in prop::collection::vec(0u64..50, 1..6),
            stripes in 1u32..6,
        ) {
            let max = largest(&free, stripes);
            prop_assert!(exactly(&free, max.saturating_add(1), stripes).is_none() && max <= usable(&free, stripes));
            if max > 0 {
                let Placement { disks, extents, .. } = exactly(&free, max, stripes).unwrap();
                let share = extents.div_ceil(stripes.into());
                let space = disks.iter().map(|disk| free[*disk].min(share)).sum::<u64>();
                prop_assert!(space >= extents);
            }
        }
    }
}
