//! Running the command as a user does.

use serde_json::Value;
use std::{fs, path::PathBuf, process::Command};

/// A folder in which the command runs.
pub struct Folder(pub PathBuf);

#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn empty(name: &str) -> Self {
        let name = format!("cli-{name}-{}", std::process::id());
        let folder = Self(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name));
        fs::create_dir_all(&folder.0).unwrap();
        folder
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.join(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    pub fn subcommand(&self, name: &str, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_device-buddy"));
        command.current_dir(&self.0).arg(name).args(arguments.split_whitespace());
        command
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    pub fn objects(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The one object of a run that went well and had nothing to warn of.
    #[track_caller]
    pub fn object(&self) -> Value {
        assert_eq!((self.code, &*self.stderr, self.objects().len()), (Some(0), "", 1), "{self:?}");
        self.objects().remove(0)
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, message: &str) {
        assert_eq!((self.code, &*self.stdout), (Some(code), ""), "{self:?}");
        assert!(self.stderr.starts_with("error: ") && self.stderr.contains(message), "{self:?}");
    }
}
