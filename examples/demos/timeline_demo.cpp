// The main thread waits 3 s for a lock that a sleeping thread holds. A CPU profile shows almost nothing, and
// `ubdiag timeline -- timeline_demo` shows why.
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "demo.h"

static std::mutex lock;
static std::atomic<bool> isHeld;

__attribute__((noinline)) void HoldLockAndSleep() {
    pthread_setname_np(pthread_self(), "holder");
    lock.lock();
    isHeld = true;
    sleep(3);
    lock.unlock();
    Keep(&lock);
}

__attribute__((noinline)) void WaitForLock() {
    lock.lock();
    lock.unlock();
    Keep(&lock);
}

int main(int count, char** words) {
    const Demo demo(count, words, {});
    demo.Wait("start");
    std::thread holder(HoldLockAndSleep);
    while (!isHeld) std::this_thread::yield();
    WaitForLock();
    holder.join();
    demo.Wait("exit");
}
