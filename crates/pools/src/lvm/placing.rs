//! Which disks get a volume's extents. Each function takes the free extents of every disk.

use std::cmp::Reverse;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// Positions among the group's disks.
    pub disks: Vec<usize>,
    pub stripes: u32,
    /// In all: those asked for, rounded up to the same number on each stripe.
    pub extents: u64,
}

fn roomiest_first(free: &[u64]) -> Vec<(usize, u64)> {
    let mut disks: Vec<_> = free.iter().copied().enumerate().collect();
    disks.sort_by_key(|(_, free)| Reverse(*free));
    disks
}

/// With exactly so many stripes. One stripe may run over several disks.
pub(crate) fn exactly(free: &[u64], extents: u64, stripes: u32) -> Option<Placement> {
    let extents = extents.checked_next_multiple_of(stripes.into())?;
    if extents > largest(free, stripes) {
        return None;
    }
    let (mut disks, mut missing) = (Vec::new(), extents);
    for (disk, free) in roomiest_first(free) {
        if if stripes == 1 { missing == 0 } else { disks.len() == stripes as usize } {
            break;
        }
        disks.push(disk);
        missing = missing.saturating_sub(free);
    }
    Some(Placement { disks, stripes, extents })
}

/// Over as many disks as have room for their share, without going past `most_extents`.
pub(crate) fn widest(free: &[u64], extents: u64, most_extents: u64) -> Option<Placement> {
    // LVM's limit, and no more stripes than extents.
    let most_stripes = u32::try_from((free.len() as u64).min(extents).min(128)).ok()?;
    let all = (1..=most_stripes).rev().filter_map(|stripes| exactly(free, extents, stripes));
    all.into_iter().find(|placement| placement.extents <= most_extents)
}

/// The extents of the largest volume that has so many stripes.
pub(crate) fn largest(free: &[u64], stripes: u32) -> u64 {
    if stripes <= 1 {
        return free.iter().copied().fold(0, u64::saturating_add);
    }
    let narrowest =
        roomiest_first(free).get((stripes as usize).saturating_sub(1)).map_or(0, |(_, free)| *free);
    narrowest.saturating_mul(stripes.into())
}

/// The extents of all the volumes with so many stripes that fit together. No disk gives more
/// than one stripe of each.
pub(crate) fn usable(free: &[u64], stripes: u32) -> u64 {
    let disks = roomiest_first(free);
    let without_roomiest = |count: u32| {
        let rest =
            disks.iter().skip(count as usize).map(|(_, free)| *free).fold(0, u64::saturating_add);
        rest.checked_div(stripes.saturating_sub(count).into()).unwrap_or(0)
    };
    (0..stripes).map(without_roomiest).min().unwrap_or(0).saturating_mul(stripes.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_volume_is_as_wide_as_room_and_its_limit_allow() {
        let layout = |free: &[u64], extents, most| {
            widest(free, extents, most).map(|at| (at.stripes, at.extents, at.disks))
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
            let most = largest(&free, stripes);
            prop_assert!(exactly(&free, most.saturating_add(1), stripes).is_none() && most <= usable(&free, stripes));
            if most > 0 {
                let Placement { disks, extents, .. } = exactly(&free, most, stripes).unwrap();
                let share = extents.div_ceil(stripes.into());
                let room = disks.iter().map(|disk| free[*disk].min(share)).sum::<u64>();
                prop_assert!(room >= extents);
            }
        }
    }
}
