fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let csi = std::env::var("DEP_HOLDFAST_CSI_PROTO")?;
    println!("cargo::rerun-if-changed={csi}");
    let descriptors = protox::compile(["peer.proto"], ["proto", &csi])?;
    let builder = tonic_prost_build::configure()
        .bytes(".holdfast.peer.v1.Piece.data")
        .extern_path(".csi.v1", "::holdfast_csi::v1");
    let as_json = r#"#[derive(serde::Serialize, serde::Deserialize)] #[serde(default, rename_all = "camelCase")]"#;
    let builder = builder
        .type_attribute(".holdfast.peer.v1.Pool", as_json)
        .type_attribute(".holdfast.peer.v1.Finding", as_json)
        .type_attribute(".holdfast.peer.v1.ProtectionReport", as_json)
        .type_attribute(".holdfast.peer.v1.StandbyReport", as_json)
        .type_attribute(".holdfast.peer.v1.BackupReport", as_json)
        .type_attribute(".holdfast.peer.v1.VolumeReport", as_json);
    Ok(builder.compile_fds(descriptors)?)
}
