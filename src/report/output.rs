//! Where a result goes: stdout, and the files of `--out`.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::json::Head;
use super::{Document, Format, Report, render};
use crate::failure::{Status, fail, failure};

pub struct Output {
    /// When the command started.
    pub head: Head,
    pub stdout: Format,
    files: Vec<(PathBuf, Format)>,
}

impl Output {
    /// Checks the files before anything is measured, and leaves what they hold until there is something new.
    pub fn open<R: Report>(stdout: Format, paths: &[PathBuf]) -> Result<Self> {
        let files = paths.iter().map(|path| Ok((path.clone(), format_of::<R>(path)?))).collect::<Result<_>>()?;
        for path in paths {
            let existed = path.symlink_metadata().is_ok();
            let opened = OpenOptions::new().append(true).create(true).open(path);
            opened
                .map_err(|error| failure!(Usage, "cannot write {}: {error}; choose another --out", path.display()))?;
            if !existed {
                fs::remove_file(path)?;
            }
        }
        Ok(Self { head: Head::now::<R>(), stdout, files })
    }

    /// Writes `body` to the files and to stdout.
    pub fn finish<R: Report>(&self, body: R) -> Result<Status> {
        let document = Document { head: self.head.clone(), body };
        let saved = self.save(&document);
        print(&render(&document, self.stdout)?)?;
        saved.map(|()| document.body.status())
    }

    /// Writes the files alone. One that fails does not cost the others.
    pub fn save<R: Report>(&self, document: &Document<R>) -> Result<()> {
        let write = |(path, format): &(PathBuf, Format)| {
            crate::files::replace(path, &render(document, *format)?)
                .with_context(|| format!("cannot write {}", path.display()))
        };
        self.files.iter().map(write).fold(Ok(()), Result::and)
    }
}

/// To stdout. A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to stdout"),
        _ => Ok(()),
    }
}

fn format_of<R: Report>(path: &Path) -> Result<Format> {
    let files = R::files();
    let offered = || files.iter();
    match offered().find(|(name, _)| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(name))) {
        Some((_, format)) => Ok(*format),
        None => {
            let names: Vec<_> = offered().map(|(name, _)| format!(".{name}")).collect();
            fail!(Usage, "cannot tell the format of {}; end its name in {}", path.display(), names.join(", "))
        }
    }
}
