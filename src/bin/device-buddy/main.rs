//! The `device-buddy` command.

#![forbid(unsafe_code)]

mod args;
mod failure;
mod input;
mod min_limit;
mod output;
mod replay;
mod report;
mod warning;

use args::{Args, Command};
use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    match Args::parse().command {
        Command::Replay(args) => replay::run(&args),
    }
}
