//! Tests the classifier on excerpts of logs. `kinds.txt` has more samples for each class.

use super::*;
use crate::domain::framework;

const OOM: &str = "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.";
const TIMEOUT: &str =
    "[rank0]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)";
const PEER_GONE: &str = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [127.0.0.1]:1";
const CLEANUP: &str =
    "During handling of the above exception, another exception occurred:\nModuleNotFoundError: No module named 'x'";

fn step(number: u64) -> String {
    format!(
        " iteration {number}/ 99 | consumed samples: 8 | lm loss: 3.0E+00 | loss scale: 1.0 | grad norm: 0.7 | number of nan iterations: 0 |"
    )
}

/// torchrun's report that rank 1 failed first, with this status.
fn root_cause(code: i32) -> String {
    format!(
        "x.ChildFailedError: \nRoot Cause (first observed failure):\n  rank      : 1 (local_rank: 1)\n  exitcode  : {code} (pid: 7)"
    )
}

fn explain(parts: &[&str], own: &[config::SignatureConfig]) -> Finding {
    let framework = framework::for_job(&config::JobConfig::default()).unwrap();
    let mut classifier = Classifier::new(&*framework, own).unwrap();
    for line in parts.iter().flat_map(|part| part.lines()) {
        classifier.read_line(line);
    }
    classifier.conclude(false)
}

fn class(parts: &[&str]) -> String {
    explain(parts, &[]).class.to_string()
}

#[test]
fn each_class_is_recognised_by_its_message() {
    for (expected, retry, line) in [
        ("cuda_oom", false, OOM),
        ("npu_oom", false, "RuntimeError: NPU out of memory. Tried to allocate 1.00 GiB"),
        ("musa_oom", false, "RuntimeError: MUSA out of memory. Tried to allocate 1.00 GiB"),
        ("host_oom", true, "[12.5] Memory cgroup out of memory: Killed process 7 (python)"),
        ("sigkill", true, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
        ("nccl_timeout", true, TIMEOUT),
        ("nccl_remote", true, PEER_GONE),
        (
            "gpu_ecc",
            true,
            "Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC error encountered",
        ),
        ("gpu_ecc", true, "NVRM: Xid (PCI:0000:01:00): 94, pid=7, Contained: SM"),
        ("gpu_nvlink", false, "NVRM: Xid (PCI:0000:01:00): 149, NETIR_LINK_EVT  Fatal  XC0"),
        ("none", false, "NVRM: Xid (PCI:0000:01:00): 145, RLW_REMAP Nonfatal XC0"),
        ("gpu_lost", false, "NVRM: Xid (PCI:0000:01:00): 79, pid=7"),
        ("container_gpu_access", true, "Failed to initialize NVML: Unknown Error"),
        ("nan", true, "RuntimeError: Rank 0, iteration 4: Unexpected result nan (message='x')"),
        ("nan", true, " iteration 3/ 9 | consumed samples: 12 | loss scale: 1.0 | grad norm: nan |"),
        ("none", false, " iteration 3/ 9 | consumed samples: 12 | loss scale: 65536.0 | grad norm: nan |"),
        ("disk_full", false, "OSError: [Errno 122] Disk quota exceeded"),
        ("shm", false, "RuntimeError: unable to write to file </torch_7_1>: No space left on device (28)"),
        ("addr_in_use", true, "DistNetworkError: code: -98, name: EADDRINUSE"),
        ("rendezvous", true, "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"),
        ("import_config", false, "hydra.errors.ConfigCompositionException: Could not override 'train.lr'."),
        ("import_config", false, "[rank0]: AssertionError: global batch size (5) is not divisible"),
        ("dataset", false, "ValueError: mmap length is greater than file size"),
        ("corrupt_checkpoint", false, "torch.distributed.checkpoint.api.CheckpointException: ranks:dict_keys([0])"),
        ("stop_lost_checkpoint", true, "W0101 10:00:00.1 7 api.py:1] Received 15 death signal, shutting down workers"),
        ("hccl_timeout", true, "EI0002: The wait execution of the Notify register times out."),
        ("hccl_init", true, "EJ0001: Failed to initialize the HCCP process."),
        ("mccl_timeout", true, "Watchdog caught collective operation timeout: WorkMCCL(SeqNum=1)"),
        ("musa_error", true, "RuntimeError: MUSA error: unknown error"),
        ("unknown", true, "RuntimeError: CUDA error: an illegal memory access was encountered"),
        ("none", false, "WARNING:root:CUDA out of memory. Trying a smaller batch"),
        ("none", false, &step(1)),
    ] {
        let finding = explain(&[line], &[]);
        assert_eq!((finding.class.to_string().as_str(), finding.retry), (expected, retry), "{line}");
    }
}

/// One log of `kinds.txt`, with the finding that it should get.
struct Sample {
    class: &'static str,
    retry: bool,
    lines: Vec<&'static str>,
}

fn samples() -> Vec<Sample> {
    let mut samples: Vec<Sample> = Vec::new();
    for section in include_str!("kinds.txt").split("\n== ").skip(1) {
        let (heading, lines) = section.split_once('\n').unwrap();
        let (class, retry) = heading.split_once(' ').unwrap();
        for line in lines.lines() {
            match line.strip_prefix("+ ") {
                Some(continuation) => samples.last_mut().unwrap().lines.push(continuation),
                None => samples.push(Sample { class, retry: retry == "yes", lines: vec![line] }),
            }
        }
    }
    samples
}

#[test]
fn each_sample_is_recognised_behind_any_launchers_prefix() {
    let prefixes =
        ["", "[default3]:", " 12: ", "node01: ", "\x1b[36m(Worker pid=7, ip=192.0.2.1)\x1b[0m ", "10:00:00 [Rank 02] "];
    let samples = samples();
    let mut wrong = Vec::new();
    for Sample { class, retry, lines } in &samples {
        for prefix in prefixes {
            let log: String = lines.iter().map(|line| format!("{prefix}{line}\n")).collect();
            let finding = explain(&[&log], &[]);
            if finding.class.to_string() != *class || finding.retry != *retry {
                wrong.push(format!("{}, and not {class}:\n{log}", finding.class));
            }
        }
    }
    assert!(samples.len() > 80 && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn no_sample_is_blamed_once_steps_have_followed_it() {
    for Sample { lines, .. } in samples() {
        assert_eq!(class(&[&lines.join("\n"), &step(1), &step(2)]), "none", "{lines:?}");
    }
}

#[test]
fn the_steps_of_another_trainer_count_too() {
    let first = "step: 1  loss:  6.9";
    let second = "{'loss': 6.8, 'epoch': 0.1}";
    assert_eq!([class(&[OOM, first]), class(&[OOM, first, second])], ["cuda_oom", "none"]);
    assert_eq!(class(&[OOM, first, second, first, second, &root_cause(1)]), "cuda_oom");
    assert_eq!(class(&[first, "ValueError: odd batch"]), "unknown");
    let bar = "Epoch 0:  5%|#   | 5/99 [00:01<00:19, loss=6.8]";
    assert_eq!(class(&[OOM, bar, bar]), "cuda_oom");
}

#[test]
fn a_warning_explains_a_death_that_nothing_else_does() {
    let warning = "WARNING:root:could not write the shard: [Errno 122] Disk quota exceeded";
    assert_eq!([class(&[warning]), class(&[warning, &root_cause(1)])], ["none", "disk_full"]);
    assert!(explain(&[warning, &root_cause(1)], &[]).retry);
    assert_eq!(class(&[warning, TIMEOUT, &root_cause(-6)]), "nccl_timeout");
    assert_eq!(class(&[warning, &step(1), &step(2), warning, &root_cause(1)]), "unknown");
    assert_eq!(class(&["WARNING: ImportError: no apex", &root_cause(1)]), "unknown");
}

#[test]
fn a_traceback_after_a_tolerated_error_is_caught_unless_it_begins_at_the_top() {
    let beginning_in = |frame: &str| {
        let frame = format!("  File \"a.py\", line 1, in {frame}");
        class(&["apex is not available", "Traceback (most recent call last):", &frame, "ImportError: no apex"])
    };
    assert_eq!([beginning_in("try_apex"), beginning_in("<module>")], ["none", "import_config"]);
}

#[test]
fn one_ranks_ignored_exception_does_not_hide_anothers() {
    let log = |second: u8| {
        let heading = "0: Exception ignored in: <function f>\n0: Traceback (most recent call last):";
        class(&[heading, &format!("{second}: OSError: [Errno 5] Input/output error")])
    };
    assert_eq!([log(0), log(1)], ["none", "storage"]);
}

#[test]
fn an_import_that_failed_long_before_is_not_what_ended_a_rank() {
    assert_eq!(class(&["ModuleNotFoundError: No module named 'x'", PEER_GONE]), "nccl_remote");
    assert_eq!(class(&["[rank1]: ModuleNotFoundError: No module named 'x'", PEER_GONE]), "import_config");
}

#[test]
fn an_excerpt_may_begin_in_the_middle_of_a_chain() {
    assert_eq!(class(&[CLEANUP]), "import_config");
}

#[test]
fn a_background_save_that_may_not_read_its_tensors_explains_a_hang() {
    let finding = explain(&[&step(1), "RuntimeError: pidfd_getfd: Operation not permitted"], &[]);
    assert!(finding.is_specific && finding.remedy.contains("docker.cap_add = [\"SYS_PTRACE\"]"), "{finding:?}");
}

#[test]
fn fabric_manager_is_given_time() {
    assert_eq!(explain(&["Error 802: system not yet initialized"], &[]).pause.as_secs(), 60);
}

#[test]
fn a_cause_beats_its_consequences_in_any_order() {
    assert_eq!([class(&[TIMEOUT, OOM]), class(&[OOM, TIMEOUT])], ["cuda_oom"; 2]);
    assert_eq!(class(&[&step(1), "[rank1]: IndexError: boom", PEER_GONE, CLEANUP, &root_cause(1)]), "unknown");
    assert_eq!(class(&[&step(1), PEER_GONE, CLEANUP, "  exitcode  : -9 (pid: 8)", &root_cause(1)]), "sigkill");
}

#[test]
fn a_wrapper_or_a_peer_does_not_hide_the_cause() {
    assert_eq!(
        class(&["DistBackendError: NCCL error in: x.cpp:1", "Net : Connection closed by remote peer"]),
        "nccl_remote"
    );
    assert_eq!(class(&[PEER_GONE, &root_cause(-2)]), "unknown");
    assert_eq!(
        class(&["[NeMo W 10:00] no plugin: ImportError: x", "json.decoder.JSONDecodeError: x", TIMEOUT]),
        "nccl_timeout"
    );
    assert!(explain(&["CUDA error: uncorrectable ECC error", "NVRM: Xid (PCI:0000:01:00): 94, pid=7"], &[]).retry);
    let nan = " iteration 3/ 3 | consumed samples: 12 | loss scale: 1.0 | grad norm: nan |";
    assert_eq!(class(&[nan, "[after training is done]"]), "nan");
}

#[test]
fn a_rank_that_torchrun_killed_is_no_cause() {
    let forced = "W0101 10:00:00.1 7 api.py:1] Unable to shutdown process 8 via 15, forcefully exiting via 9";
    assert_eq!(class(&[&step(1), TIMEOUT, forced, "  exitcode  : -9 (pid: 8)", &root_cause(-6)]), "nccl_timeout");
}

#[test]
fn a_sigterm_is_a_stop_only_if_it_came_first() {
    let sibling = "  exitcode  : -15 (pid: 8)";
    assert_eq!(class(&[sibling, &root_cause(1)]), "unknown");
    assert_eq!(class(&[sibling, &root_cause(-15)]), "stop_lost_checkpoint");
}

#[test]
fn an_error_that_the_job_survived_did_not_kill_it() {
    let flood = [&step(1), OOM, &step(2), OOM, &step(3), OOM];
    let then = |end: &[&str]| class(&[&flood, end].concat());
    assert_eq!([then(&[]), then(&[TIMEOUT]), then(&[&root_cause(-9)])], ["none", "nccl_timeout", "sigkill"]);
    assert_eq!(then(&[&root_cause(1)]), "cuda_oom");
    assert_eq!(class(&[&step(1), OOM, &step(2)]), "none");
    assert_eq!(class(&[&step(1), OOM, &step(2), &root_cause(1)]), "cuda_oom");
    assert_eq!(class(&[OOM, &root_cause(1), &step(1)]), "none");
}

#[test]
fn a_clean_exit_is_no_failure_despite_its_tracebacks() {
    assert_eq!(class(&[&step(1), "ERROR:Pretrain failed on rank=0 with SystemExit: 0.", CLEANUP]), "none");
}

#[test]
fn the_ranks_status_is_read_from_torchruns_report() {
    let finding = explain(&[&root_cause(17)], &[]);
    assert_eq!(
        (finding.rank_codes, finding.evidence),
        (vec![17], vec!["torchrun saw rank 1 fail first, with status 17".to_owned()])
    );
}

#[test]
fn the_users_own_signature_comes_first() {
    let own = config::SignatureConfig {
        class: "licence".into(),
        pattern: "lease [0-9]+ ran out".into(),
        retry: Some(false),
        remedy: None,
    };
    let finding = explain(&[OOM, "WARNING: lease 7 ran out"], &[own]);
    assert_eq!((finding.class.to_string().as_str(), finding.retry), ("licence", false));
}
