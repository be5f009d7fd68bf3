use super::super::fixture::*;
use super::*;
use crate::{Policy, Priority};

const RTT: f64 = 0.125;

struct Bench {
    session: Fixture,
    boost: Boost,
}

/// A flow's number, and which of its packets it is, from 1.
type Packet = (u64, u64);

impl Bench {
    fn new(links: &[LinkView], flows: &[FlowView]) -> Bench {
        let mut bench = Bench { session: Fixture::new(links, &[]), boost: Boost::default() };
        flows.iter().for_each(|&flow| bench.offer(flow));
        bench
    }

    fn offer(&mut self, flow: FlowView) {
        self.session.flows.retain(|known| known.id != flow.id);
        self.session.flows.push(flow);
        self.boost.on_ready(&self.session, &flow);
    }

    /// Lets the links send all they can, in the order given, and returns what each sent. It is all acknowledged.
    fn round(&mut self, order: &[usize]) -> Vec<Vec<Packet>> {
        let links = self.session.links.clone();
        let mut sent = vec![Vec::new(); links.len()];
        let mut unsent: BTreeMap<_, Vec<_>> =
            self.session.flows.iter().map(|flow| (flow.id, (1..=flow.fresh / MTU).collect())).collect();
        for &at in order {
            while self.session.links[at].open
                && let Some(pick) = self.boost.pick(&self.session, &self.session.links[at])
            {
                sent[at].push((pick.flow.0, unsent.get_mut(&pick.flow).unwrap().remove((pick.skip / MTU) as usize)));
                let link = &mut self.session.links[at];
                link.in_flight += MTU;
                link.open = link.in_flight < link.window;
                let flow = self.session.flows.iter_mut().find(|flow| flow.id == pick.flow).unwrap();
                (flow.fresh, flow.last_link) = (flow.fresh - MTU, Some(link.id));
                let drained = flow.fresh == 0;
                self.boost.on_sent(&self.session, pick.flow, MTU as usize, drained);
            }
        }
        self.session.links = links;
        sent
    }

    fn wait(&mut self, seconds: f64) {
        self.session.now = self.session.now.plus_seconds(seconds);
    }

    fn links_of_flows(&mut self) -> Vec<u8> {
        self.boost.replan(&self.session);
        self.boost.active.values().map(|flow| flow.assignment.link.unwrap().0).collect()
    }
}

#[test]
fn figure_7() {
    for order in [[0, 1], [1, 0]] {
        let mut bench = Bench::new(&[link(1, 2, RTT), link(2, 4, RTT)], &[flow(1, 1), flow(2, 2), flow(3, 3)]);
        assert_eq!(bench.links_of_flows(), [1, 2, 2]);
        assert_eq!(bench.round(&order), [vec![(1, 1), (3, 1)], vec![(2, 1), (3, 2), (2, 2), (3, 3)]]);
    }
}

#[test]
fn flows_are_assigned_by_window_over_round_trip_and_moved_only_as_needed() {
    let flows: Vec<_> = (1..=8).map(|id| flow(id, 1)).collect();
    let mut bench = Bench::new(&[link(0, 10, RTT), link(1, 60, 2.0 * RTT)], &flows);
    assert_eq!(bench.links_of_flows(), [0, 0, 1, 1, 1, 1, 1, 1]);
    bench.session.links[0] = link(0, 30, RTT);
    bench.wait(0.09);
    assert_eq!(bench.links_of_flows(), [0, 0, 1, 1, 1, 1, 1, 1]);
    bench.wait(0.02);
    assert_eq!(bench.links_of_flows(), [0, 0, 1, 1, 1, 1, 0, 0]);
}

#[test]
fn a_new_flow_is_assigned_at_once_and_one_idle_for_a_second_is_dropped() {
    let mut bench = Bench::new(&[link(0, 10, RTT), link(1, 10, RTT)], &[flow(1, 1)]);
    bench.round(&[0, 1]);
    bench.offer(flow(2, 1));
    assert_eq!(bench.links_of_flows(), [0, 1]);
    bench.wait(0.9);
    assert_eq!(bench.links_of_flows(), [0, 1]);
    bench.wait(0.2);
    assert_eq!(bench.links_of_flows(), [0]);
}

#[test]
fn the_flow_that_has_sent_least_goes_first_unless_a_rule_says_otherwise() {
    let mut bench = Bench::new(&[link(0, 4, RTT)], &[flow(1, 100)]);
    bench.round(&[0]);
    bench.offer(flow(2, 100));
    assert_eq!(bench.round(&[0]), [[(2, 1), (2, 2), (2, 3), (2, 4)]]);
    assert_eq!(bench.round(&[0]), [[(1, 1), (2, 1), (1, 2), (2, 2)]]);
    bench.offer(FlowView { policy: Policy { priority: Priority::High, ..Policy::default() }, ..flow(1, 3) });
    bench.offer(flow(3, 100));
    assert_eq!(bench.round(&[0]), [[(1, 1), (1, 2), (1, 3), (3, 1)]]);
}

#[test]
fn a_flow_leaves_its_link_only_when_that_is_full_and_then_the_nearest_gets_its_first_packets() {
    let links = [link(0, 2, RTT), link(1, 2, 2.0 * RTT), link(2, 12, 4.0 * RTT)];
    assert_eq!(
        Bench::new(&links, &[flow(1, 12)]).round(&[0, 1, 2]).iter().map(Vec::len).collect::<Vec<_>>(),
        [0, 0, 12]
    );
    let sent = Bench::new(&links, &[flow(1, 15)]).round(&[2, 1, 0]);
    assert_eq!(sent, [vec![(1, 1), (1, 2)], vec![(1, 3)], (4..=15).map(|packet| (1, packet)).collect()]);
}

#[test]
fn a_replicated_flow_cycles_through_the_links() {
    let call = FlowView { policy: Policy { replicate: true, ..Policy::default() }, ..flow(1, 3) };
    let mut bench = Bench::new(&[link(0, 9, RTT), link(1, 9, RTT), link(2, 9, RTT)], &[call]);
    assert_eq!(bench.round(&[0, 1, 2]), [[(1, 1)], [(1, 2)], [(1, 3)]]);
}

#[test]
fn a_flow_whose_link_is_withdrawn_moves_at_once() {
    let mut bench = Bench::new(&[link(0, 9, RTT), link(1, 2, RTT)], &[flow(1, 1)]);
    assert_eq!(bench.links_of_flows(), [0]);
    bench.session.flows[0].allowed = LinkSet(2);
    assert_eq!(bench.round(&[0, 1]), [vec![], vec![(1, 1)]]);
}
