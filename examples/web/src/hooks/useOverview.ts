import useSWR from "swr";
import { fetchOverview } from "../api";

const POLL_INTERVAL_MS = 1500;

/** Polls the conversation list, which is also how this tab detects changes made in another tab. */
export function useOverview() {
  const { data, error, mutate } = useSWR("overview", fetchOverview, {
    refreshInterval: POLL_INTERVAL_MS,
    dedupingInterval: 0,
    focusThrottleInterval: 0,
    onErrorRetry: (_error, _key, _config, revalidate) => setTimeout(revalidate, POLL_INTERVAL_MS),
  });
  return { overview: data, isOffline: error !== undefined, refreshOverview: () => void mutate() };
}
