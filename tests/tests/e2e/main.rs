//! The product as users run it: installed, with real programs, on real sockets.

mod access;
mod across_hosts;
mod building;
mod cachestat;
mod command_line;
mod containers;
mod coordinators;
mod deploying;
mod guest;
mod hostile_files;
mod measuring;
mod memory_cluster;
mod memory_reports;
mod mempoint;
mod memstat_probes;
mod memstat_sampler;
mod mesh;
mod nemesis;
mod profile;
mod raw_agent;
mod simulated;
mod storage;
mod timeline;
mod users;
