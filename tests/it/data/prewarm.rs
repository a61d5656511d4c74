//! Tests the prewarms that need no Python.

use std::fs::File;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use super::*;

#[test]
fn the_page_cache_is_filled_up_to_its_budget() {
    // Use a real disk, since the temporary folder may be in memory.
    let (project, disk) = (Project::scripted(Process, &[]), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let files = ["a.bin", "b.bin", "z.idx"].map(|name| disk.path().join(name));
    files.iter().for_each(|file| std::fs::write(file, vec![1; 40 << 20]).unwrap());
    let resident = |budget: &str| {
        for file in files.iter().map(|file| File::open(file).unwrap()) {
            file.sync_all().unwrap();
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        }
        project.set(&format!(
            "prewarm = [{{ kind = 'page-cache', paths = ['{}'], max_size = '{budget}' }}]",
            disk.path().display()
        ));
        let report = project.ok("prewarm --json").json()[0].clone();
        assert_eq!(report["bytes"], 120 << 20);
        report["resident_bytes"].as_u64().unwrap() >> 20
    };
    assert_eq!([resident("0"), resident("40MiB"), resident("1GB")], [0, 40, 120]);
}

#[test]
fn start_prewarms_after_the_data_is_there_and_before_the_launch() {
    let project = with_data(Process);
    project.set(
        "prewarm = [{ kind = 'page-cache' }, \
         { kind = 'command', command = ['sh', '-c', 'test ! -e launches && cp $0.bin copy.bin', '{{data.validation}}'] }]",
    );
    project.ok("start --foreground").says("is in the page cache");
    assert_eq!(project.text_of("copy"), "held$out$");
    project.ok("prewarm page-cache");
    project.run("prewarm").exits(1).says("exited with status 1");
}

#[test]
fn keys_that_do_not_suit_the_kind_are_refused() {
    let project = Project::scripted(Process, &[]);
    project.set("prewarm = [{ kind = 'hf-datasets' }, { kind = 'command', max_size = '1GB' }]");
    project.run("prewarm").exits(2).says("needs `paths`").says("needs `command`").says("takes `max_size`");
    project.set("prewarm = [{ kind = 'pagecache' }]").run("prewarm").exits(2).says("Did you mean `page-cache`?");
}
