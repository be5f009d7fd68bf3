//! `hawser link`.

use clap::error::ErrorKind;
use daemon::{Instance, Switched};
use model::units::{Period, Size};

use super::{Place, agrees, expecting, is_interactive};

#[derive(clap::Args)]
pub struct Arguments {
    /// The link's name or its interface
    name: String,
    #[arg(ignore_case = true)]
    action: Action,
    /// With `used`: how much of the quota is spent, such as 12GB
    #[arg(num_args = 1..=2)]
    size: Vec<String>,
    /// With `off`: turn it on again unless `hawser confirm` is run within this time, such as 5m
    #[arg(long, value_name = "TIME", value_parser = expecting::<Period>)]
    confirm_within: Option<Period>,
    #[command(flatten)]
    place: Place,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    Off,
    On,
    Used,
}

fn misused(message: &str) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}

pub fn run(Arguments { name, action, size, confirm_within, place }: Arguments) -> anyhow::Result<()> {
    let instance = place.instance();
    match (action, confirm_within) {
        (Action::On | Action::Used, Some(_)) => misused("--confirm-within goes only with `off`"),
        (Action::On | Action::Off, _) if !size.is_empty() => misused("a size goes only with `used`"),
        (Action::Off, _) => turn_off(&instance, &name, confirm_within)?,
        (Action::On, None) => drop(instance.switch_link(&name, true, None, false)?),
        (Action::Used, None) => match size.join(" ").parse() {
            Ok(Size(bytes)) => instance.set_used(&name, bytes)?,
            Err(expected) => misused(&format!("`used` must be followed by {expected}")),
        },
    }
    Ok(())
}

fn turn_off(instance: &Instance, name: &str, confirm_within: Option<Period>) -> anyhow::Result<()> {
    let turn_off = |spare_last| instance.switch_link(name, false, confirm_within.map(|Period(time)| time), spare_last);
    if turn_off(true)? == Switched::NotTheLastLink {
        eprintln!("Warning: {name} is the last working link. Without it the site is cut off, also from afar.");
        if confirm_within.is_none() && is_interactive() {
            let advice = "With --confirm-within 5m it would come back by itself.";
            anyhow::ensure!(agrees(&format!("{advice} Turn it off for good?")), "{name} was left on");
        }
        turn_off(false)?;
    }
    if let Some(time) = confirm_within {
        eprintln!("Run `hawser confirm` within {time}, or {name} comes back on.");
    }
    Ok(())
}
