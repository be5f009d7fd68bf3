//! Links that behave as radios do: they serve in slots, lose packets in runs, pause, and hand over.

use std::sync::Arc;

use channel::{BurstLoss, Config, Link, Rate, RateTrace, Reorder};

use crate::link_sets::{HORIZON, link, lossy, ms, queued};

/// Something that happens again and again. All in milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Recurring {
    pub first: u64,
    pub every: u64,
    pub lasting: u64,
}

/// Slots in milliseconds.
pub fn slotted(link: Link, down: u64, up: u64) -> Link {
    Link { down: Config { slot: ms(down), ..link.down }, up: Config { slot: ms(up), ..link.up } }
}

pub fn fading(link: Link, share: f64, mean_length: f64) -> Link {
    link.map(|way| Config { burst_loss: Some(BurstLoss { share, mean_length }), ..way })
}

/// Everything is dropped during each handover.
pub fn handing_over(link: Link, Recurring { first, every, lasting }: Recurring) -> Link {
    let starts = (0..).map(|count| ms(first + count * every)).take_while(|&start| start < HORIZON);
    let outages: Vec<_> = starts.map(|start| start..start + ms(lasting)).collect();
    link.map(|way| Config { outages: outages.clone(), ..way })
}

/// Packets wait during each pause.
pub fn pausing(link: Link, Recurring { first, every, lasting }: Recurring) -> Link {
    link.map(|way| {
        let rate = way.rate.mean();
        let steps = [(ms(first), rate), (ms(lasting), 0.0), (ms(every - first - lasting), rate)];
        Config { rate: Rate::Trace(Arc::new(RateTrace::new(steps).expect("a period takes time"))), ..way }
    })
}

fn dish(handovers: Recurring) -> Link {
    handing_over(slotted(fading(lossy(link(80.0, 12.0, 30), 0.0, 4), 0.005, 3.0), 1, 4), handovers)
}

pub fn starlink() -> Link {
    dish(Recurring { first: 7000, every: 15_000, lasting: 80 })
}

fn sim(down: f64, up: f64, rtt: u64, jitter: u64, slot: u64) -> Link {
    slotted(queued(lossy(link(down, up, rtt), 0.0, jitter), 600), 1, slot)
}

pub fn lte() -> Link {
    pausing(sim(30.0, 10.0, 45, 6, 10), Recurring { first: 4000, every: 4300, lasting: 60 })
}

/// Sets of radios, each with a trouble of its own.
pub fn all() -> Vec<(&'static str, Vec<Link>)> {
    let overtaking =
        |link, share, by| queued(link, 300).map(|way| Config { reorder: Some(Reorder { share, by: ms(by) }), ..way });
    let weak = fading(sim(12.0, 5.0, 50, 15, 20), 0.03, 4.0);
    let weaker = fading(sim(8.0, 4.0, 80, 20, 20), 0.02, 4.0);
    vec![
        ("dish-and-sim", vec![starlink(), lte()]),
        ("obstructed", vec![dish(Recurring { first: 3000, every: 5000, lasting: 1200 }), lte()]),
        ("three-carriers", [40, 90, 150].map(|rtt| lossy(sim(20.0, 6.0, rtt, 0, 10), 0.002, 8)).into()),
        ("overtaking", vec![overtaking(link(60.0, 20.0, 25), 0.03, 10), overtaking(link(20.0, 10.0, 50), 0.01, 24)]),
        ("far-lossy", vec![lossy(link(10.0, 4.0, 600), 0.01, 5)]),
        (
            "weak-signal",
            vec![
                pausing(weak, Recurring { first: 2800, every: 3100, lasting: 250 }),
                handing_over(weaker, Recurring { first: 4800, every: 7000, lasting: 500 }),
            ],
        ),
    ]
}

/// One of [`all`], or of [`crate::link_sets::steady`].
pub fn named(name: &str) -> Vec<Link> {
    let found = all().into_iter().find(|(known, _)| *known == name);
    found.map_or_else(|| crate::link_sets::named(name).into(), |(_, links)| links)
}
