//! Reading the files that users name, and writing the files that they ask for.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::Result;

use crate::failure::{fail, failure};

/// A file that a user names, of at most `most_mebibytes`.
pub fn read_text(path: &Path, most_mebibytes: u64) -> Result<String> {
    let unreadable = |error| failure!(Usage, "cannot read {}: {error}", path.display());
    let file = File::open(path).map_err(unreadable)?;
    let most = most_mebibytes << 20;
    let mut text = String::new();
    if file.metadata()?.len() > most || file.take(most + 1).read_to_string(&mut text).map_err(unreadable)? as u64 > most
    {
        fail!(Usage, "{} is larger than the limit of {most_mebibytes} MiB", path.display());
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Replaces a file so that a reader sees the old contents or the new, never a part. The new ones are written beside it
/// and renamed. A pipe or a device, which cannot be replaced, is written directly.
pub fn replace(path: &Path, contents: &str) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    let is_dangling_link = old.is_none() && path.is_symlink();
    if is_dangling_link || old.as_ref().is_some_and(|old| !old.is_file()) {
        return fs::write(path, contents);
    }
    // A symbolic link stays, and its target is replaced.
    let target = if old.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
    let folder = target.parent().expect("a file is in a folder");
    // The name must not end as the target's does, or a collector of `*.prom` would read it.
    let mut builder = tempfile::Builder::new();
    builder.prefix(".rdma-gpu-bench-").permissions(fs::Permissions::from_mode(0o666));
    let mut new = match builder.tempfile_in(folder) {
        // The user may own the file and not its folder.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return fs::write(path, contents),
        new => new?,
    };
    if let Some(old) = old {
        new.as_file().set_permissions(old.permissions())?;
        // Only root may give a file away.
        let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
    }
    new.write_all(contents.as_bytes())?;
    new.as_file().sync_data()?;
    match new.persist(&target) {
        // A file that is mounted into a container cannot be renamed over.
        Err(refused) if refused.error.kind() == io::ErrorKind::ResourceBusy => fs::write(path, contents),
        outcome => outcome.map(drop).map_err(io::Error::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_never_sees_part_of_a_file_that_two_writers_replace() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("result.prom");
        let versions = ["a", "b"].map(|letter| letter.repeat(1 << 18));
        replace(path, &versions[0]).unwrap();
        std::thread::scope(|scope| {
            let write = |version| scope.spawn(move || (0..30).for_each(|_| replace(path, version).unwrap()));
            let writers = [write(&versions[0]), write(&versions[1])];
            while !writers.iter().all(|writer| writer.is_finished()) {
                assert!(versions.contains(&fs::read_to_string(path).unwrap()));
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_and_the_mode_stay() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        replace(&link, "new").unwrap();
        assert!(link.is_symlink() && fs::read_to_string(&file).unwrap() == "new");
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o640);
    }

    #[test]
    fn a_pipe_stays_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = &folder.path().join("pipe");
        nix::unistd::mkfifo(pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| fs::read_to_string(pipe).unwrap());
            replace(pipe, "through").unwrap();
            assert_eq!(reader.join().unwrap(), "through");
        });
    }
}
