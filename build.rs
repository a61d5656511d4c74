//! Builds the shim as a static program, which `src/shim/mod.rs` embeds. It also takes plotly.js out of its crate, and
//! keeps a shared PCRE2 out of the binary.
//!
//! The shim must run in any image, whatever its libc, while trainctl itself stays dynamically linked so that it can
//! look up users and hosts. Cargo cannot link two targets of one package differently, so this script calls rustc.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, fs, io};

const SHIM_SOURCES: [&str; 5] =
    ["src/shim/program", "src/shim/protocol.rs", "src/shim/roles.rs", "src/sys/procfs.rs", "src/sys/raw.rs"];

fn main() -> ExitCode {
    for source in SHIM_SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    if cargo_variable("CARGO_CFG_TARGET_OS") != "linux" {
        println!("cargo::error=trainctl runs on Linux only");
        return ExitCode::FAILURE;
    }

    if let Err(error) = write_chart_library() {
        println!("cargo::error=cannot write plotly.js: {error}");
        return ExitCode::FAILURE;
    }

    if let Err(error) = prefer_static_pcre2() {
        println!("cargo::error=cannot copy libpcre2-8.a: {error}");
        return ExitCode::FAILURE;
    }

    let output = match rustc_command().output() {
        Ok(output) => output,
        Err(error) => {
            println!("cargo::error=cannot run rustc to build the shim: {error}");
            return ExitCode::FAILURE;
        }
    };
    if output.status.success() {
        return ExitCode::SUCCESS;
    }

    let errors = String::from_utf8_lossy(&output.stderr);
    println!("cargo::error=cannot build the shim (rustc: {})", output.status);
    for line in errors.lines() {
        println!("cargo::error={line}");
    }
    if errors.contains("error: linking with") {
        println!("cargo::error=the shim needs a static libc: install libc6-dev (Debian) or glibc-static (RHEL)");
    }
    ExitCode::FAILURE
}

/// The crate offers plotly.js only as HTML, in the first of two script elements. The second typesets mathematics.
fn write_chart_library() -> io::Result<()> {
    let elements = plotly::Plot::offline_js_sources();
    let script = elements.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    let (script, _) = script.ok_or_else(|| io::Error::other("the plotly crate has no script element"))?;
    fs::write(PathBuf::from(cargo_variable("OUT_DIR")).join("plotly.js"), script)
}

/// `cargo install --git` does not read `.cargo/config.toml`, so the tokenizer then takes the system's PCRE2 if there is
/// one. The linker looks in `OUT_DIR` first, where it finds only the static form of that library.
fn prefer_static_pcre2() -> io::Result<()> {
    const ARCHIVE: &str = "libpcre2-8.a";
    let linker = env::var_os("RUSTC_LINKER").unwrap_or_else(|| "cc".into());
    let answer = Command::new(linker).arg(format!("-print-file-name={ARCHIVE}")).output()?.stdout;
    let archive = PathBuf::from(String::from_utf8_lossy(&answer).trim());
    // A compiler that has no such file prints the bare name.
    if archive.is_absolute() {
        let folder = PathBuf::from(cargo_variable("OUT_DIR"));
        fs::write(folder.join(ARCHIVE), fs::read(archive)?)?;
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    Ok(())
}

fn rustc_command() -> Command {
    let mut rustc = Command::new(cargo_variable("RUSTC"));
    rustc
        .args(["src/shim/program/main.rs", "--edition=2024", "--crate-name=trainctl_shim", "--cap-lints=allow"])
        .args(["-Ctarget-feature=+crt-static", "-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        // A static program that is position-independent crashes at once if it is linked against an old glibc.
        .arg("-Crelocation-model=static")
        .arg("--target")
        .arg(cargo_variable("TARGET"))
        .arg("-o")
        .arg(PathBuf::from(cargo_variable("OUT_DIR")).join("trainctl-shim"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc
}

fn cargo_variable(name: &str) -> OsString {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"))
}
