/// How fine-grained a point is. A point records when its level is at most the gate, which is `Debug` by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Level {
    /// Level 1: a whole request or subsystem.
    #[default]
    SubSystem = 1,
    /// Level 2: a main stage.
    KeyModule = 2,
    /// Level 3: a step within a stage.
    Module = 3,
    /// Level 4: the finest detail.
    Debug = 4,
}
