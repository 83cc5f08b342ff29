//! The `device-buddy` command.

#![forbid(unsafe_code)]

mod args;
mod explain;
mod failure;
mod input;
mod job;
mod json;
mod min_limit;
mod output;
mod page;
mod plan;
mod pools;
mod replay;
mod report;
mod units;
mod verdict;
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
