//! The binary as a host volume plugin. `tests/system/host_volume.rs` has its refusals.

use crate::lab::*;

#[test]
fn a_host_volume_keeps_its_data_and_its_size_and_grows() {
    let lab = Lab::take();
    lab.sh(manual("Host volumes"));
    let written = lab.write("scratch");
    assert!((30..64).contains(&lab.room("scratch")));
    lab.sh(manual("Growing a host volume"));
    assert_eq!(lab.checksum("scratch"), written);
    assert!((80..128).contains(&lab.room("scratch")));

    let node = text(&lab.running("scratch").unwrap()["NodeName"]).to_owned();
    lab.cut_power(&node);
    lab.power_on(&node);
    assert_eq!(lab.checksum("scratch"), written);
    let misspelt = "sed s/uid/uuid/ examples/nomad/scratch.volume.hcl | sed s/scratch/other/ | nomad volume create -";
    lab.assert_refuses(misspelt, "uid");
}
