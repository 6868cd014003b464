//! What people type, and volumes that could be mistaken for others.

use std::fs;

use holdfast_model::Source;

use crate::snapshots::from;
use crate::support::*;

#[test]
fn promise_2_a_volume_that_has_lost_its_record_is_not_made_anew() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        let directory = node.record(&claim.id).parent().unwrap().to_owned();
        fs::rename(&directory, node.path("kept")).unwrap();
        let again = agent.create_volume(request("v", Kind::Ext4, ""));
        assert_refused(again, Code::FailedPrecondition, "record");
        node.assert_refuses("volume create v --size 16Mi", &claim.id);
        assert_eq!(node.json("volume list").as_array().unwrap().len(), 1);
        fs::rename(node.path("kept"), &directory).unwrap();
        claim.assert_holds(&sum);
        claim.finish();
    });
}

#[test]
fn promise_3_a_name_that_is_another_volumes_id_destroys_neither() {
    isolated(|node| {
        let id_of = |words: &str| node.json(words)["id"].as_str().unwrap().to_owned();
        let first = id_of("volume create first --size 16Mi");
        let second = id_of(&format!("volume create {first} --size 16Mi"));
        node.assert_refuses(&format!("volume delete {first}"), &second);
        node.run(&format!("volume delete {second}"));
        assert_eq!(node.id_of("first"), first);

        let one = id_of("snapshot create first one");
        let other = id_of(&format!("snapshot create first {one}"));
        node.assert_refuses(&format!("snapshot delete {one}"), &other);
        assert_eq!(node.json("snapshot list").as_array().unwrap().len(), 2);
    });
}

#[test]
fn options_that_only_mount_reads_are_accepted() {
    isolated(|node| {
        let agent = node.agent();
        let options = ["_netdev", "nofail", "x-systemd.device-timeout=5", "noatime"];
        let claim = agent.claim("v", Kind::Ext4, "").with(Mode::SingleNodeWriter, &options);
        claim.start();
        assert!(mount_options(&claim.target).contains(&"noatime".to_owned()));
        claim.finish();
    });
}

#[test]
fn bytes_per_inode_sets_the_number_of_inodes() {
    isolated(|node| {
        for (size, ratio, inodes) in [
            ("64Mi", "1Ki", 65_536..=65_536),
            ("64Mi", "4Ki", 16_384..=16_384),
            ("1Gi", "1Mi", 1024..=1024),
            ("16Mi", "64Mi", 11..=64),
        ] {
            node.run(&format!(
                "volume create v --size {size} -p bytesPerInode={ratio} -p provisioning=thin --mount m"
            ));
            let found: u64 = sh("stat -fc %c \"$1\"", &[&node.path("m")]).parse().unwrap();
            assert!(inodes.contains(&found), "{size}, {ratio}: {found}");
            node.assert_refuses("volume modify v bytesPerInode=8Ki", "cannot be changed");
            node.run("volume unmount v");
            node.run("volume delete v");
        }
        for flags in ["--fs-type xfs", "--block"] {
            let create = format!("volume create v --size 300Mi {flags} -p bytesPerInode=4Ki");
            node.assert_refuses(&create, "only for ext4");
        }
    });
}

#[test]
fn a_read_only_many_volume_needs_a_source_and_serves_several_readers() {
    isolated(|node| {
        let agent = node.agent();
        let source = agent.claim("source", Kind::Ext4, "");
        let sum = source.fill();
        source.stop();
        let many = CreateVolumeRequest {
            volume_capabilities: vec![Kind::Ext4.capability(Mode::MultiNodeReaderOnly, &[])],
            ..request("many", Kind::Ext4, "")
        };
        assert_refused(agent.create_volume(many.clone()), Code::InvalidArgument, "its source");
        let claim = agent.try_claim(from(Source::Volume, &source.id, many), Kind::Ext4).unwrap();
        let claim = claim.with(Mode::MultiNodeReaderOnly, &[]);
        let readers = [claim.sibling("one", false), claim.sibling("other", false)];
        for reader in &readers {
            reader.start();
            assert_eq!(checksum(&reader.data()), sum);
            try_sh("touch \"$1/new\"", &[&reader.target]).unwrap_err();
        }
        readers[0].unpublish().unwrap();
        source.delete().unwrap();
        readers[1].finish();
    });
}

#[test]
fn a_slip_is_accepted_with_a_warning() {
    isolated(|node| {
        let warning_of = |words: &str| {
            let output = node.command(&[]).args(words.split(' ')).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stderr).unwrap()
        };
        assert_eq!(warning_of("volume create sound --size 100Mi -p provisioning=thin"), "");
        assert!(warning_of("volume create small --size 100").contains("as in 100Mi"));
        let misspelt = "volume create v --size 1Mi -p csi.storage.k8s.io/fs-type=xfs";
        assert!(warning_of(misspelt).contains("did you mean \"csi.storage.k8s.io/fstype\""));
        node.configure("", "reserve = 10");
        assert!(warning_of("pool list").contains("reserve of the pool default is 10 bytes"));
    });
}
