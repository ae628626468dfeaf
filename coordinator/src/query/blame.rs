//! Which outliers are only the effects of others.

use ubdiag_protocol::report::{Outlier, Place};

/// Of an outlier's excess, for another to account for it.
const ACCOUNTS_FOR: f32 = 0.3;

/// A delay shows in every stage around it and in every caller, with the same excess. The innermost stage is the
/// shortest, so there it is the largest factor. Puts the culprits first, the costliest before the others.
pub fn blame(outliers: &mut [Outlier], calls: impl Fn(&str, &str, &str) -> bool) {
    let rank = |outlier: &Outlier| (outlier.is_busy, outlier.is_busy && !matches!(outlier.place, Place::Node(_)));
    outliers.sort_by(|a, b| rank(a).cmp(&rank(b)).then(b.factor().total_cmp(&a.factor())));
    let reaches = |culprit: &Outlier, victim: &Outlier| match (&victim.place, &culprit.place) {
        (Place::Everywhere | Place::Labelled(_), _) => true,
        (Place::Node(node), Place::Link { from, .. }) => node == from,
        (Place::Target(peer), Place::Link { from, to }) => peer == from || peer == to,
        (Place::Link { from, to }, Place::Link { from: back_from, to: back_to }) => {
            [from, to] == [back_from, back_to] || [to, from] == [back_from, back_to]
        }
        (Place::Link { from, .. }, Place::Node(node) | Place::Target(node)) if from == node => true,
        (Place::Node(node), place) if place.node().is_some_and(|peer| calls(node, &victim.series.program, peer)) => {
            true
        }
        (place, other) => place.node() == other.node(),
    };
    for at in 0..outliers.len() {
        let (earlier, [victim, ..]) = outliers.split_at_mut(at) else { continue };
        let accounts_for = |culprit: &&Outlier| match (culprit.is_busy, victim.is_busy) {
            (false, false) => culprit.excess() >= ACCOUNTS_FOR * victim.excess() && reaches(culprit, victim),
            (true, true) => culprit.place.node() == victim.place.node(),
            _ => false,
        };
        let culprit = earlier.iter().filter(|other| other.when.overlaps(victim.when)).find(accounts_for);
        victim.victim_of =
            culprit.map(|culprit| culprit.victim_of.clone().unwrap_or((culprit.place.clone(), culprit.series.clone())));
    }
    let order = |outlier: &Outlier| (outlier.victim_of.is_some(), outlier.is_over, outlier.is_busy);
    outliers.sort_by(|a, b| order(a).cmp(&order(b)).then(b.excess().total_cmp(&a.excess())));
}
