//! Builds the guest agent, static and optimised whatever the profile, for the binary to embed.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["../guest", "../guest-protocol", "../sync", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is TARGET_DIR/PROFILE/build/PACKAGE/out. The outer build holds the lock on the profile's directory,
    // and one beside it is shared by every profile and by clippy.
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out.ancestors().nth(4).unwrap_or(&out).join("agent");
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--locked",
            "--package",
            "aenv-guest",
            "--profile",
            "guest",
            "--target",
            TARGET,
            "--target-dir",
        ])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build".into());
    }
    println!("cargo::rustc-env=AENV_GUEST={}", target_dir.join(TARGET).join("guest/aenv-guest").display());
    Ok(())
}
