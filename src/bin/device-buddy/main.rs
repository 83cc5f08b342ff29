//! The `device-buddy` command.

#![forbid(unsafe_code)]

mod args;
mod failure;
mod input;
mod min_limit;
mod output;
mod plan;
mod replay;
mod report;
mod warning;

use args::{Args, Command};
use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    let outcome = match Args::parse().command {
        Command::Replay(args) => replay::run(&args),
        Command::Plan(args) => plan::run(&args),
    };
    ExitCode::from(outcome.unwrap_or_else(|failure| failure.print()) as u8)
}
