//! The controller calls, beyond what csi-sanity asks.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use crate::faults::step_named;
use crate::support::*;

#[test]
fn a_repeated_create_gives_the_same_volume_or_says_what_differs() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "readAhead=1Mi");
        claim.modify("readAhead=2Mi").and_then(|()| claim.expand(32 * MIB)).unwrap();
        assert_eq!(
            agent.claim("v", Kind::Ext4, "READAHEAD=1024Ki provisioning=thick").id,
            claim.id
        );
        let larger =
            CreateVolumeRequest { capacity_range: range(MIB << 6), ..request("v", Kind::Ext4, "") };
        for (other, words) in [
            (request("v", Kind::Ext4, ""), "readAhead"),
            (request("v", Kind::Block, "readAhead=1Mi"), "type (ext4)"),
            (larger, "size (32Mi)"),
        ] {
            assert_refused(agent.create_volume(other), Code::AlreadyExists, words);
        }
        claim.finish();
    });
}

#[test]
fn create_has_the_specifications_codes() {
    isolated(|node| {
        let agent = node.agent();
        let base = request("v", Kind::Xfs, "");
        let sized = |required_bytes, limit_bytes| CreateVolumeRequest {
            capacity_range: Some(CapacityRange { required_bytes, limit_bytes }),
            ..base.clone()
        };
        let able =
            |volume_capabilities| CreateVolumeRequest { volume_capabilities, ..base.clone() };
        let both =
            [Kind::Xfs, Kind::Block].map(|kind| kind.capability(Mode::SingleNodeWriter, &[]));
        let many = Kind::Xfs.capability(Mode::MultiNodeMultiWriter, &[]);
        let sourced =
            CreateVolumeRequest { volume_content_source: Some(Default::default()), ..base.clone() };
        let fixed = CreateVolumeRequest { mutable_parameters: pairs("uid=1"), ..base.clone() };
        for (request, code, words) in [
            (sized(-1, 0), Code::InvalidArgument, "negative"),
            (sized(2 * MIB, MIB), Code::OutOfRange, "above limit_bytes"),
            (sized(MIB, 100 * MIB), Code::OutOfRange, "300Mi"),
            (sized(i64::MAX, 0), Code::OutOfRange, "at most"),
            (sized(15 << 40, 0), Code::ResourceExhausted, "has room for"),
            (able(both.into()), Code::InvalidArgument, "both"),
            (able(vec![many]), Code::InvalidArgument, "single-node"),
            (sourced, Code::InvalidArgument, "snapshot or volume is missing"),
            (fixed, Code::InvalidArgument, "cannot be changed"),
            (request(&"n".repeat(129), Kind::Block, ""), Code::InvalidArgument, "128 bytes"),
        ] {
            assert_refused(agent.create_volume(request), code, words);
        }
        assert!(node.volume_files().is_empty());
    });
}

#[test]
fn a_volume_is_where_its_pool_is() {
    isolated(|node| {
        node.configure("", "[pools.fast]\nlocation = 'file:fast'\nreserve = 0");
        let agent = node.agent();
        let pools = node.json("pool list");
        let label = |index: usize| {
            format!("holdfast.csi/pool-{}=true", pools[index]["uuid"].as_str().unwrap())
        };
        let here = agent.node_get_info(Default::default()).unwrap().accessible_topology.unwrap();
        assert_eq!(
            here.segments,
            pairs(&format!("holdfast.csi/node=n1 {} {}", label(0), label(1)))
        );

        let within = |place: &str| CreateVolumeRequest {
            accessibility_requirements: Some(TopologyRequirement {
                requisite: vec![Topology { segments: pairs(place) }],
                preferred: Vec::new(),
            }),
            ..request("v", Kind::Block, "pool=Fast")
        };
        let elsewhere = within("holdfast.csi/node=n2");
        assert_refused(agent.create_volume(elsewhere.clone()), Code::ResourceExhausted, "topology");
        let volume = agent.create_volume(within("holdfast.csi/node=n1")).unwrap().volume.unwrap();
        assert_eq!(volume.accessible_topology, [Topology { segments: pairs(&label(1)) }]);
        assert_refused(agent.create_volume(elsewhere), Code::AlreadyExists, "topology");
        assert_refused(
            agent.create_volume(request("v", Kind::Block, "")),
            Code::AlreadyExists,
            "pool",
        );

        let room = |parameters, place: &str| {
            let accessible_topology = Some(Topology { segments: pairs(place) });
            let request = GetCapacityRequest {
                parameters: pairs(parameters),
                accessible_topology,
                ..Default::default()
            };
            agent.get_capacity(request).unwrap().available_capacity
        };
        assert!(room("pool=fast", &label(1)) > 0);
        assert_eq!([room("pool=fast", "holdfast.csi/node=n2"), room("pool=slow", "")], [0, 0]);
    });
}

#[test]
fn pages_cover_every_volume_once_while_volumes_are_deleted() {
    isolated(|node| {
        let agent = node.agent();
        let make = |n| agent.claim(&format!("v{n}"), Kind::Block, "provisioning=thin").id;
        let mut unseen: BTreeSet<_> = (0..10).map(make).collect();
        let mut starting_token = String::new();
        for expected in [3, 3, 3, 1] {
            let page =
                agent.list_volumes(ListVolumesRequest { max_entries: 3, starting_token }).unwrap();
            assert_eq!(page.entries.len(), expected);
            for entry in page.entries {
                let volume_id = entry.volume.unwrap().volume_id;
                assert!(unseen.remove(&volume_id));
                agent
                    .delete_volume(DeleteVolumeRequest { volume_id, ..Default::default() })
                    .unwrap();
            }
            starting_token = page.next_token;
        }
        assert!(unseen.is_empty() && starting_token.is_empty());
    });
}

#[test]
fn validation_confirms_only_what_is_true() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Ext4, "uid=5");
        let confirms = |kind: Kind, mode, parameters| {
            let request = ValidateVolumeCapabilitiesRequest {
                volume_id: claim.id.clone(),
                volume_capabilities: vec![kind.capability(mode, &[])],
                parameters: pairs(parameters),
                ..Default::default()
            };
            let answer = agent.validate_volume_capabilities(request).unwrap();
            assert_eq!(answer.confirmed.is_some(), answer.message.is_empty());
            answer.confirmed.is_some()
        };
        assert!(confirms(Kind::Ext4, Mode::SingleNodeSingleWriter, "uid=5 pool=default"));
        assert!(!confirms(Kind::Ext4, Mode::MultiNodeReaderOnly, ""));
        assert!(!confirms(Kind::Xfs, Mode::SingleNodeWriter, ""));
        assert!(!confirms(Kind::Ext4, Mode::SingleNodeWriter, "uid=6"));
    });
}

#[test]
fn a_refused_modify_changes_nothing_and_an_accepted_one_is_live() {
    isolated(|node| {
        let agent = node.agent();
        let request = CreateVolumeRequest {
            mutable_parameters: pairs("readAhead=64Ki fenceAfter=1m"),
            ..request("v", Kind::Block, "readAhead=8Ki")
        };
        let claim = agent.try_claim(request, Kind::Block).unwrap();
        claim.start();
        let read_ahead_sectors = || sh("blockdev --getra \"$1\"", &[&claim.target]);
        let state = || (fs::read(node.record(&claim.id)).unwrap(), read_ahead_sectors());
        let before = state();
        assert_eq!(before.1, "128");
        assert_refused(claim.modify(""), Code::InvalidArgument, "at least one");
        for (bad, words) in [
            ("lostAfter=30s", "shorter than lostAfter"),
            ("provisioning=thin", "cannot become thin"),
            ("fsType=xfs", "cannot be changed"),
            ("writeIops=100", "cannot enforce"),
            ("colour=red", "not a parameter"),
        ] {
            assert_refused(
                claim.modify(&format!("readAhead=1Mi {bad}")),
                Code::InvalidArgument,
                words,
            );
            assert_eq!(state(), before);
        }

        claim.modify("readAhead=1Mi writeIops=unlimited").unwrap();
        assert_eq!(read_ahead_sectors(), "2048");
        claim.stop();
        claim.start();
        assert_eq!(read_ahead_sectors(), "2048");
        let expected = json!({"fenceAfter": "1m", "readAhead": "1Mi", "writeIops": "unlimited"});
        assert_eq!(node.json("volume show v")["parameters"], expected);
        claim.finish();
    });
}

#[test]
fn a_modify_that_fails_midway_converges_with_a_newer_one_or_a_restart() {
    isolated(|node| {
        let agent = node.agent();
        let claim = agent.claim("v", Kind::Block, "");
        claim.start();
        let step =
            step_named(node, "set the read-ahead", || claim.modify("readAhead=4Ki").unwrap());
        let newer = || claim.modify("undeleteWindow=0").unwrap();
        let finishers: [(&str, &str, &dyn Fn()); 2] =
            [("8Ki", "16", &newer), ("16Ki", "32", &|| agent.restart())];
        for (size, sectors, finish) in finishers {
            node.arm("fail", step);
            assert_refused(claim.modify(&format!("readAhead={size}")), Code::Internal, "recorded");
            node.disarm();
            finish();
            assert_eq!(sh("blockdev --getra \"$1\"", &[&claim.target]), sectors);
            assert!(node.json("volume show v")["pendingParameters"].is_null());
        }
        claim.finish();
    });
}

#[test]
fn xfs_and_raw_volumes_grow_under_a_workload_and_never_shrink() {
    isolated(|node| {
        let agent = node.agent();
        for kind in [Kind::Xfs, Kind::Block] {
            let claim = agent.claim("v", kind, "");
            let sum = claim.fill();
            let before = claim.visible_bytes();
            let size = kind.small_size() + 100 * MIB;
            assert_eq!(claim.expand(size - 1).unwrap(), size);
            assert_eq!(claim.expand_on_node().unwrap(), size);
            assert_eq!(claim.expand(MIB).unwrap(), size);
            assert_eq!((claim.visible_bytes(), checksum(&claim.data())), (before + 100 * MIB, sum));
            claim.finish();
        }
    });
}

#[test]
fn ext4_that_may_not_grow_while_mounted_says_so_and_grows_at_its_next_stage() {
    isolated(|node| {
        let agent = Agent::start(node, &["setpriv", "--bounding-set", "-sys_resource"]);
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        // Running out of inodes is one reason to grow, and leaves none for lost+found.
        try_sh("cd \"$1\"; seq 2000 | xargs touch", &[&claim.target]).unwrap_err();
        claim.expand(200 * MIB).unwrap();
        assert_refused(claim.expand_on_node(), Code::FailedPrecondition, "CAP_SYS_RESOURCE");
        claim.stop();
        claim.start();
        assert!(claim.visible_bytes() > 180 * MIB);
        assert_eq!((claim.expand_on_node().unwrap(), checksum(&claim.data())), (200 * MIB, sum));
        assert!(allocated_bytes(&claim.image()) >= 200 * MIB);
        claim.finish();
    });
}

#[test]
fn a_filesystem_that_refuses_to_grow_is_still_mounted() {
    isolated(|node| {
        sh("mkdir \"$1\"; ln -s /bin/false \"$1/resize2fs\"", &[&node.path("bin")]);
        let path = format!("PATH={}:/usr/bin", node.path("bin").display());
        let agent = Agent::start(node, &[&path, "setpriv", "--bounding-set", "-sys_resource"]);
        let claim = agent.claim("v", Kind::Ext4, "");
        let sum = claim.fill();
        claim.stop();
        claim.expand(32 * MIB).unwrap();
        claim.assert_holds(&sum);
        assert!(agent.log().contains("stays smaller"));
        assert_eq!(node.json("volume show v")["filesystemGrowthPending"], true);
        claim.finish();
    });
}
